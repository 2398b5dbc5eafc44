import { LabIcon } from "@jupyterlab/ui-components";

export const icon = new LabIcon({
  name: "jupyter-torch-explorer:graph",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3 jp-icon-selectable" fill="#616161">
      <path d="M8 2h8v6H8zM2 16h8v6H2zM14 16h8v6h-8zM11 8h2v3h6v5h-2v-3H7v3H5v-5h6z"/>
    </g>
  </svg>`,
});
