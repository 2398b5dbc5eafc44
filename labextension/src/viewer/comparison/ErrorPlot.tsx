// The error between two traces along their depth, on a logarithmic scale.

import { useState } from "preact/hooks";
import { classes } from "../format";
import type { ErrorPoint, ErrorPlot as Plot } from "../wire";
import type { LinkedViews } from "./link";

const agrees = ({ error, tolerance }: ErrorPoint) => error !== null && error <= tolerance;
const short = (value: number) => (value === 0 ? "0" : value.toExponential(1));
export const errorText = ({ error, tolerance }: ErrorPoint) =>
  error === null ? "NaNs or infinities differ" : `error ${short(error)}, tolerance ${short(tolerance)}`;

export function ErrorPlot({ plot: { points }, views }: { plot: Plot; views: LinkedViews }) {
  const [pointed, setPointed] = useState<ErrorPoint | null>(null);
  const tolerances = points.map(({ tolerance }) => tolerance).filter((tolerance) => tolerance > 0);
  // The scale ends a little below the tolerance. Smaller errors, and exact agreement, lie on the bottom line.
  const low = Math.floor(Math.log10(Math.min(0.1, ...tolerances))) - 2;
  const y = (value: number | null) => {
    const power = value === null ? 0 : Math.min(0, Math.max(low, Math.log10(value)));
    return `${(100 * power) / low}%`;
  };
  const x = (at: number) => `${(100 * at) / points.length}%`;
  const ticks = [0, Math.round(low / 2), low];
  const shown = pointed ?? points.find(({ left }) => left === views[0].state.selection);
  return (
    <figure class="tx-errors" aria-label="Error along the depth">
      <figcaption>
        <b>Relative error along the depth</b>
        <small>{shown ? `${shown.label}: ${errorText(shown)}` : "The dashed line is the tolerance."}</small>
      </figcaption>
      <svg aria-hidden="true" onPointerLeave={() => setPointed(null)}>
        {ticks.map((power) => (
          <g key={power} class="tx-tick">
            <line x2="100%" y1={y(10 ** power)} y2={y(10 ** power)} />
            <text x={-6} y={y(10 ** power)}>
              {power === 0 ? "1" : `${power === low ? "≤" : ""}1e${power}`}
            </text>
          </g>
        ))}
        {points.map((point, at) => (
          // biome-ignore lint/a11y/noStaticElementInteractions: the graph and the list lead to the same boxes
          <g
            key={at}
            class={classes("tx-point", agrees(point) ? "tx-good" : "tx-error", point === shown && "tx-pointed")}
            onPointerEnter={() => setPointed(point)}
            onClick={() => views[0].goTo(point.left)}
          >
            <rect x={x(at)} width={x(1)} height="100%" />
            <line x1={x(at)} x2={x(at + 1)} y1={y(point.tolerance)} y2={y(point.tolerance)} />
            <circle cx={x(at + 0.5)} cy={y(point.error)} r={points.length > 150 ? 1.75 : 3} />
          </g>
        ))}
      </svg>
    </figure>
  );
}
