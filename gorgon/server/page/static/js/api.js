/** Calls the server. Its addresses are relative, so that the page works under a proxy's path prefix. */

import {secrets} from "./preferences.js";

const GATEWAY_ERRORS = [502, 503, 504];
const UNREACHABLE = "The server cannot be reached. Check that gorgon serve is running, and that you are connected.";
const LOST = "The connection to the server was lost.";

/** Its message is for the user. Its code is the server's, or "key" for a missing or wrong API key. */
export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export async function listModels() {
  const response = await call("v1/models");
  return (await response.json()).data;
}

/** Returns a chat's message as the server takes it. */
export function asSent({role, content, images, reasoning_content: thoughts}) {
  const parts = images && [...images.map(url => ({type: "image_url", image_url: {url}})), {type: "text", text: content}];
  return {role, content: parts ?? content, reasoning_content: thoughts || undefined};
}

export async function countTokens(model, question) {
  const fields = question.images ? {messages: [asSent(question)]} : {content: question.content};
  const response = await call("tokenize", {method: "POST", body: JSON.stringify({model, ...fields})});
  return (await response.json()).tokens.length;
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({...fields, stream: true, token_sources: true});
  const response = await call("v1/chat/completions", {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    signal.throwIfAborted();
    if (done) throw new ApiError(LOST);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw reported(chunk.error);
      yield chunk;
    }
  }
}

async function call(path, options = {}) {
  const key = secrets.get("key").trim();
  const headers = {"Content-Type": "application/json"};
  // Keys are ASCII. Any other would make `fetch` throw, as if the server were down.
  if (key) headers.Authorization = `Bearer ${key.replace(/[^ -~]/g, "?")}`;
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const cause = key ? "The server refused this API key. Correct it" : "This server needs an API key. Enter it";
    throw new ApiError(`${cause} in the settings.`, "key");
  }
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw reported(body.error);
  // Only a proxy answers in another shape.
  if (GATEWAY_ERRORS.includes(response.status)) throw new ApiError(UNREACHABLE);
  throw new ApiError(`The server answered with status ${response.status}.`);
}

function reported({message, code}) {
  return new ApiError(`The server says: ${message}.`, code);
}
