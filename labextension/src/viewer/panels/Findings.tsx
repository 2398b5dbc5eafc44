// Findings as cards. A click goes to the box.

import { sentence } from "../format";
import type { Notice } from "../wire";

const SIGNS = { error: "✕", warning: "!", info: "i" };
const MOST_CARDS = 200;

/** Messages put names between backticks. */
const withCode = (message: string) =>
  message.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part));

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
        <span>{withCode(message)}</span>
        {site && !message.includes(`line ${site.line}`) && <small>{`${site.file}, line ${site.line}`}</small>}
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
