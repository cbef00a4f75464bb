/** The Copy buttons. */

import {announce, element} from "./dom.js";
import {notify} from "./notices.js";

const CONFIRMATION_MS = 1500;

export async function copy(text, button) {
  try {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyBySelecting(text, button);
  } catch {
    notify("clipboard", "The browser refused to copy. Select the text and copy it yourself.", {isError: true});
    return;
  }
  announce("Copied");
  const label = button.dataset.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => {
    button.textContent = label;
  }, CONFIRMATION_MS);
}

/** A page that comes from another machine over plain HTTP has no `navigator.clipboard`. */
function copyBySelecting(text, button) {
  const field = document.body.appendChild(element("textarea", {className: "unseen", value: text, readOnly: true}));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  if (!isCopied) throw new Error("the copy was refused");
}
