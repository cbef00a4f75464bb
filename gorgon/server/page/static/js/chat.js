/** A chat, as it is held, stored and exported. docs/chat-page.md lists its fields. */

import {isImage} from "./images.js";

export const VERSION = 1;
const TITLE_LENGTH = 60;
const TIMINGS = ["cache_n", "prompt_n", "prompt_ms", "predicted_n", "predicted_per_second", "tokens_per_step"];

export function randomId() {
  // `crypto.randomUUID` is missing over plain HTTP.
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

export function newChat() {
  return {version: VERSION, id: randomId(), revision: "", title: "", updated: 0, model: "", start: 0, messages: []};
}

export function newAnswer(model) {
  return {role: "assistant", content: "", reasoning_content: "", model, runs: [], end: "unfinished"};
}

export function titleFor(question) {
  const characters = [...question.trim().replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_LENGTH).join("") + (characters.length > TITLE_LENGTH ? "…" : "");
}

/** Returns the fields that make a chat a separate copy of itself. */
export function asCopy(chat) {
  return {id: randomId(), revision: "", title: `${chat.title} (copy)`};
}

export function isSame(first, second) {
  return JSON.stringify(first) === JSON.stringify(second);
}

/** Whether a stored or imported value is a chat of this version, with questions and answers in pairs. */
export function isChat(value) {
  return value?.version === VERSION
    && [value.id, value.revision, value.title, value.model].every(isText)
    && /^\w+$/.test(value.id)
    && Number.isFinite(value.updated)
    && Array.isArray(value.messages)
    && value.messages.length % 2 === 0
    && value.messages.every((message, index) => index % 2 ? isAnswer(message) : isQuestion(message))
    && Number.isInteger(value.start)
    && value.messages[value.start]?.role === "user";
}

function isQuestion(message) {
  const images = message?.images ?? [];
  return message?.role === "user" && isText(message.content) && Array.isArray(images) && images.every(isImage);
}

function isAnswer(message) {
  return message?.role === "assistant"
    && [message.content, message.reasoning_content, message.model, message.end].every(isText)
    && Array.isArray(message.runs)
    && message.runs.every(run => isText(run?.source) && isText(run.text))
    && (!message.timings || TIMINGS.every(name => Number.isFinite(message.timings[name])));
}

function isText(value) {
  return typeof value === "string";
}
