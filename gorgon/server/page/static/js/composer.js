/** The box that questions are typed in. Each chat has its own draft, which every tab shares. */

import {$} from "./dom.js";
import {imagesOf, setImages, setUpImages, showAttached} from "./images.js";
import {preferences} from "./preferences.js";

const IME_KEY_CODE = 229;  // Safari ends a composition before the keydown of the Enter that confirms it
const box = $("message");
let shownDraft = "";  // the name that it is stored under

const draftName = chat => `draft:${chat.messages.length ? chat.id : "new"}`;

export function setUpComposer({onSend, onStop}) {
  setUpImages();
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
  if (!shownDraft) addToDraft(chat, {content: box.value});  // typed while the page was loading
  shownDraft = draftName(chat);
  showAttached(shownDraft);
  const text = draftOf(chat).content;
  if (box.value !== text) box.value = text;
  $("send").value = isWriting ? "stop" : "send";
  $("send").textContent = isWriting ? "Stop" : "Send";
}

/** Returns the unsent question, as a message. */
export function draftOf(chat) {
  const images = imagesOf(draftName(chat));
  return {role: "user", content: preferences.get(draftName(chat)), ...(images.length && {images})};
}

export function clearDraft(chat) {
  preferences.set(draftName(chat), "");
  setImages(draftName(chat), []);
}

/** Puts a question in a chat's draft, ahead of whatever is there. */
export function addToDraft(chat, {content, images = []}) {
  const name = draftName(chat);
  preferences.set(name, [content, draftOf(chat).content].filter(Boolean).join("\n\n"));
  setImages(name, [...images, ...imagesOf(name)]);
}

/** On a touch screen this does nothing, as the keyboard would cover the answer. */
export function focusComposer() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}
