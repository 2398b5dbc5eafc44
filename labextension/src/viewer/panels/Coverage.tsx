// Which checks passed and which could not run, with the advice to use `--check`.

import { sentence } from "../format";
import type { Coverage as Checks } from "../wire";
import { Message } from "./text";

/** One row, which opens to show the names of its kinds. */
function Group({ title, kinds }: { title: string; kinds: readonly string[] }) {
  return (
    <details class="tx-kind-group">
      <summary>
        <Message text={title} /> ({kinds.length})
      </summary>
      <ul class="tx-kinds">
        {kinds.map((kind) => (
          <li key={kind}>{sentence(kind)}</li>
        ))}
      </ul>
    </details>
  );
}

const count = (groups: ReadonlyArray<{ kinds: readonly string[] }>) => groups.flatMap(({ kinds }) => kinds).length;

export function Coverage({ coverage, hasProblems }: { coverage?: Checks | null; hasProblems: boolean }) {
  if (!coverage) {
    return hasProblems ? null : <p class="tx-note">No mistake found. This trace does not say what was checked.</p>;
  }
  const { passed = [], omissions = [], checked = false, offer } = coverage;
  return (
    <div class="tx-coverage">
      {!hasProblems && <b>{checked ? "The check found no problem" : "No mistake found"}</b>}
      {!hasProblems && offer && (
        <p>
          {offer} To check, run the cell again with <code class="tx-command">%%trace --check</code> or pass{" "}
          <code class="tx-command">check=True</code>.
        </p>
      )}
      {omissions.length > 0 && (
        <details open={checked}>
          <summary>Not checked ({count(omissions)})</summary>
          {omissions.map(({ kinds, reason }) => (
            <Group key={reason} title={reason} kinds={kinds} />
          ))}
        </details>
      )}
      {passed.length > 0 && (
        <details open={checked && !hasProblems}>
          <summary>Checked and passed ({count(passed)})</summary>
          {passed.map(({ name, kinds }) => (
            <Group key={name} title={name.replace(/^./, (letter) => letter.toUpperCase())} kinds={kinds} />
          ))}
        </details>
      )}
    </div>
  );
}
