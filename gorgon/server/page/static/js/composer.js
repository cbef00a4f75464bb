/** The box that questions are typed in. Each chat has its own draft, which every tab shares. */

import {$} from "./dom.js";
import {preferences} from "./preferences.js";

const IME_KEY_CODE = 229;  // Safari ends a composition before the keydown of the Enter that confirms it
const box = $("message");
let shownDraft = "";  // the name that it is stored under

const draftName = chat => `draft:${chat.messages.length ? chat.id : "new"}`;

export function setUpComposer({onSend, onStop}) {
  box.oninput = () => preferences.set(shownDraft, box.value);
  box.onkeydown = event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === IME_KEY_CODE) return;
    event.preventDefault();
    onSend();
  };
  $("send").onclick = event => {
    event.preventDefault();
    if (event.detail > 1) return;  // the first click has turned Send into Stop, or the reverse
    if ($("send").value === "stop") onStop();
    else onSend();
  };
}

export function showComposer(chat, isWriting) {
  if (!shownDraft) addToDraft(chat, box.value);  // typed while the page was loading
  shownDraft = draftName(chat);
  const text = draftOf(chat);
  if (box.value !== text) box.value = text;
  $("send").value = isWriting ? "stop" : "send";
  $("send").textContent = isWriting ? "Stop" : "Send";
}

export function draftOf(chat) {
  return preferences.get(draftName(chat));
}

export function clearDraft(chat) {
  preferences.set(draftName(chat), "");
}

/** Puts text in a chat's draft, ahead of whatever is there. */
export function addToDraft(chat, text) {
  preferences.set(draftName(chat), [text, draftOf(chat)].filter(Boolean).join("\n\n"));
}

/** On a touch screen this does nothing, as the keyboard would cover the answer. */
export function focusComposer() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}
