/** Shows one answer: its folded thoughts, its Markdown or its coloured tokens, and the speed line. */

import {element, fromTemplate} from "./dom.js";
import {MarkdownView} from "./markdown.js";
import {coloursDrafts} from "./settings.js";

const SPEED_AFTER_SECONDS = 0.2;  // a speed over less time is noise
const ENDINGS = new Map([
  ["stopped", "Stopped"],
  ["failed", "Cut short by an error"],
  ["unfinished", "Unfinished"],
  ["length", "Reached max tokens"],
  ["full", "Filled the context"],
]);

export class AnswerView {
  node = fromTemplate("answer");
  #thoughts = new MarkdownView(this.#part(".thoughts .markdown"));
  #content = new MarkdownView(this.#part(".content"));
  #tokens = this.#part(".tokens");
  #status = this.#part(".status");
  #shownRuns = 0;
  #isFinished = false;

  constructor(message) {
    this.message = message;
  }

  /** `turn` is given while the answer is being written. */
  update(turn) {
    const {content, reasoning_content: thoughts, end} = this.message;
    if (coloursDrafts()) this.#showTokens();
    if (this.#isFinished) return;
    if (turn) {
      this.#thoughts.grow(thoughts, performance.now());
      this.#content.grow(content, performance.now());
    } else {
      this.#thoughts.finish(thoughts);
      this.#content.finish(content);
    }
    this.#isFinished = !turn;
    this.node.ariaBusy = Boolean(turn);
    this.#part(".thoughts").hidden = !thoughts;
    setText(this.#part("summary"), turn && !content ? "Thinking…" : "Thoughts");
    setText(this.#status, turn ? progress(turn) : summary(this.message));
    this.#status.classList.toggle("error", end === "failed");
  }

  /** Adds the new tokens. Of the runs that are shown, only the last can have grown. */
  #showTokens() {
    const {runs} = this.message;
    const last = this.#tokens.lastChild?.firstChild;
    if (last) last.appendData(runs[this.#shownRuns - 1].text.slice(last.length));
    for (const {source, text} of runs.slice(this.#shownRuns)) {
      this.#tokens.appendChild(element("span", {}, text)).dataset.source = source;
    }
    this.#shownRuns = runs.length;
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function progress({answer, isLoading, tokens, startedAt}) {
  if (!startedAt) return isLoading ? `Loading ${answer.model}…` : "Reading the prompt…";
  const seconds = (performance.now() - startedAt) / 1000;
  if (seconds < SPEED_AFTER_SECONDS) return "Writing…";
  return `${tokens} tokens · ${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
}

function summary({end, model, timings}) {
  const speed = timings ? [
    `${timings.predicted_n} ${timings.predicted_n === 1 ? "token" : "tokens"}`,
    `${timings.predicted_per_second.toFixed(1)} tokens/s`,
    `${timings.tokens_per_step.toFixed(2)} tokens/step`,
    `first token in ${timings.prompt_ms.toFixed(0)} ms`,
    `${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`,
  ] : [];
  return [ENDINGS.get(end), ...speed, model].filter(Boolean).join(" · ");
}
