// Findings as cards. A click goes to the box.

import { placeOf, sentence } from "../format";
import type { Notice } from "../wire";
import { Message } from "./text";

const SIGNS = { error: "✕", warning: "!", info: "i" };
const MOST_CARDS = 200;

export function Findings({ notices, onGo }: { notices: readonly Notice[]; onGo?: (key: string) => void }) {
  return notices.slice(0, MOST_CARDS).map(({ kind, severity, message, key, site }, index) => {
    const content = (
      <>
        <b>
          <span class="tx-sign" role="img" aria-label={severity}>
            {SIGNS[severity]}
          </span>
          {sentence(kind)}
        </b>
        <span>
          <Message text={message} />
        </span>
        {site && !message.includes(`line ${site.line}`) && <small>{placeOf(site)}</small>}
      </>
    );
    return key && onGo ? (
      <button key={index} type="button" class={`tx-notice tx-${severity}`} onClick={() => onGo(key)}>
        {content}
      </button>
    ) : (
      <div key={index} class={`tx-notice tx-${severity}`}>
        {content}
      </div>
    );
  });
}
