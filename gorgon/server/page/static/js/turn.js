/** One answer being written. */

import {asSent, streamChat} from "./api.js";
import {newAnswer} from "./chat.js";
import {loadModels, modelFor} from "./models.js";
import {store} from "./store.js";

const SAVE_INTERVAL_MS = 1000;
export const TOO_LONG = "context_length_exceeded";

export class Turn {
  tokens = 0;
  startedAt = null;  // the time of the first token
  #chat;
  #controller = new AbortController();
  #saveTimer = null;

  /** The chat must end with a question, and gets an empty answer. */
  constructor(chat) {
    const model = modelFor(chat.model);
    this.#chat = chat;
    this.isLoading = model.loaded === false;
    this.answer = newAnswer(model.id);
    chat.model = model.id;
    chat.messages.push(this.answer);
  }

  /**
   * Streams the answer, and saves the chat from its first token on. It resolves to the error that ended it, if any.
   * With `makesRoom`, the chat's oldest messages are left out until the rest fit.
   */
  async run({system, options, makesRoom}) {
    const answer = this.answer;
    let error;
    if (makesRoom) this.#leaveOutOldest();
    do {
      error = await this.#stream(system, options).catch(error => error);
    } while (makesRoom && error?.code === TOO_LONG && this.#leaveOutOldest());

    // A model's context length and defaults are listed only once it has been loaded.
    if (!this.#controller.signal.aborted) await loadModels().catch(() => {});
    clearTimeout(this.#saveTimer);
    if (this.#controller.signal.aborted) return;
    if (error) answer.end = "failed";
    else if (answer.end === "length" && this.#hasFilledContext()) answer.end = "full";
    return error;
  }

  stop() {
    if (this.answer.end === "unfinished") this.answer.end = "stopped";
    this.#controller.abort();
    clearTimeout(this.#saveTimer);
  }

  async #stream(system, options) {
    const messages = this.#chat.messages.slice(this.#chat.start, -1).map(asSent);
    if (system) messages.unshift({role: "system", content: system});
    const fields = {...options, model: this.answer.model || undefined, messages};
    for await (const chunk of streamChat(fields, this.#controller.signal)) this.#take(chunk);
  }

  #take({model, timings, choices: [{delta, token_sources = [], finish_reason}]}) {
    const answer = this.answer;
    answer.model = model;
    answer.content += delta.content ?? "";
    answer.reasoning_content += delta.reasoning_content ?? "";
    for (const {source, text} of token_sources) {
      if (answer.runs.at(-1)?.source === source) answer.runs.at(-1).text += text;
      else answer.runs.push({source, text});
    }
    this.tokens += token_sources.length;
    if (finish_reason) Object.assign(answer, {end: finish_reason, timings});
    if (this.tokens || finish_reason) {
      this.#saveTimer ??= setTimeout(() => this.#save(), this.startedAt ? SAVE_INTERVAL_MS : 0);
      this.startedAt ??= performance.now();
    }
  }

  #save() {
    this.#saveTimer = null;
    store.save(this.#chat);
  }

  #hasFilledContext() {
    const {model, timings} = this.answer;
    return timings.cache_n + timings.prompt_n + timings.predicted_n >= modelFor(model).max_model_len;
  }

  /**
   * Stops sending the older half of the earlier turns, and returns whether there were any. Half leaves room for several
   * more turns, over which the prompt's start stays the same and cached.
   */
  #leaveOutOldest() {
    const chat = this.#chat;
    const earlierTurns = (chat.messages.length - chat.start) / 2 - 1;
    chat.start += 2 * Math.ceil(earlierTurns / 2);
    return earlierTurns > 0;
  }
}
