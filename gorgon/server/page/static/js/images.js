/** Images for a question: attaching them, and showing them. */

import {$, element, patch} from "./dom.js";
import {notify} from "./notices.js";

const DATA_URL = /^data:image\/[\w.+-]+;base64,[\w+/=]*$/;
// Every request sends all of a chat's images again, so a photo is scaled down. Models see no more than this anyway.
const KEPT_BYTES = 1 << 20;
const LONGEST_SIDE = 2048;
const JPEG_QUALITY = 0.92;
const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

const attached = new Map();  // by the name of the draft; they are too large for localStorage
let shownDraft = "";

export function isImage(value) {
  return typeof value === "string" && DATA_URL.test(value);
}

export function imagesOf(draft) {
  return attached.get(draft) ?? [];
}

export function setImages(draft, images) {
  attached.set(draft, images);
}

export function thumbnail(src) {
  return element("img", {className: "thumbnail", src, alt: "An attached image"});
}

export function setUpImages() {
  $("attach").onclick = () => $("attach-file").click();
  $("attach-file").onchange = ({target}) => {
    attach([...target.files]);
    target.value = "";
  };
  $("message").onpaste = event => {
    // Office programs put a picture of copied text beside the text itself.
    if (!event.clipboardData.types.includes("text/plain")) attach([...event.clipboardData.files]);
  };
  document.ondragover = event => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = event => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  };
  $("attached").onclick = ({target}) => {
    const removed = target.closest("button")?.value;
    setImages(shownDraft, imagesOf(shownDraft).filter((_, index) => String(index) !== removed));
    showAttached(shownDraft);
  };
}

export function showAttached(draft) {
  shownDraft = draft;
  const remove = value => element("button", {type: "button", value, ariaLabel: "Remove this image"}, "×");
  patch($("attached"), imagesOf(draft).map((src, index) => element("li", {}, thumbnail(src), remove(index))));
}

async function attach(files) {
  const draft = shownDraft;
  const refuse = text => notify("request", text, {isError: true});
  if (files.length && $("attach").hidden) return refuse("This model reads only text. Pick one that sees images.");
  for (const file of files) {
    try {
      const image = await dataUrl(await forModel(file));
      setImages(draft, [...imagesOf(draft), image]);
    } catch {
      refuse(`${file.name} is no image that this browser can open. Save it as a JPEG or a PNG.`);
    }
    showAttached(shownDraft);
  }
}

/** Returns the file itself if it is small, and otherwise an upright JPEG on white. */
async function forModel(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= KEPT_BYTES && SERVER_TYPES.includes(file.type)) return file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({type: "image/jpeg", quality: JPEG_QUALITY});
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
