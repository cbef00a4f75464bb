/** Builds DOM nodes from markdown-it's tokens. Its HTML renderer is never used. */

import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import {element, patch} from "./dom.js";

const LINK = /^(https?:\/\/|mailto:)/i;
// The parser lets emphasis nest without limit, and a browser crashes on a tree that is thousands deep.
const MAX_DEPTH = 120;
// An open block is parsed whole at each update, so a long one is updated less often: at most this much text is parsed
// per millisecond, which keeps the work linear.
const CHARACTERS_PER_MS = 50;

const parser = new MarkdownIt({html: false, linkify: true});
parser.linkify.set({fuzzyLink: false, fuzzyEmail: false});  // or else setup.py would be a link

/** Shows a text that may grow. Only the blocks that further text can change are parsed again. */
export class MarkdownView {
  #parent;
  #shown = 0;  // characters
  #settledText = 0;  // characters in the blocks that cannot change
  #settledNodes = 0;
  #nextUpdate = 0;

  constructor(parent) {
    this.#parent = parent;
  }

  /** Shows the text so far, unless it is too soon. It is to be called once a frame, with the time in ms. */
  grow(text, now) {
    if (text.length === this.#shown || now < this.#nextUpdate) return;
    const tail = text.slice(this.#settledText);
    const tokens = parser.parse(tail, {});
    patch(this.#parent, build(tokens), this.#settledNodes);
    this.#shown = text.length;
    this.#nextUpdate = now + tail.length / CHARACTERS_PER_MS;

    // A block is closed once another has begun on a whole line. Half a line may yet join it, as in "2" and "2.".
    const lineStarts = [0, ...Array.from(tail.matchAll(/\r\n?|\n/g), end => end.index + end[0].length)];
    const blocks = tokens.filter(token => token.level === 0 && token.nesting >= 0);
    const open = blocks.findLastIndex(block => block.map[0] < lineStarts.length - 1);
    if (open > 0) {
      this.#settledText += lineStarts[blocks[open].map[0]];
      this.#settledNodes += open;
    }
  }

  /** Shows the whole text. Parsing it in one piece resolves references to links that are defined further down. */
  finish(text) {
    patch(this.#parent, build(parser.parse(text, {})));
  }
}

/** Returns one node for each top-level block. */
function build(tokens) {
  const root = document.createDocumentFragment();
  appendTokens(root, tokens, 0);
  for (const block of root.children) block.dir ||= "auto";
  return root.childNodes;
}

function appendTokens(root, tokens, depth) {
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.hidden) continue;  // a paragraph of a tight list
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(depth + open.length > MAX_DEPTH ? parent : appendContainer(parent, token));
    else if (token.type === "inline") appendTokens(parent, token.children, depth + open.length);
    else parent.append(leaf(token));
  }
}

/** Appends the element that a token opens, and returns the node that takes its children. */
function appendContainer(parent, token) {
  if (token.type === "link_open") return parent.appendChild(link(token.attrGet("href")));
  const node = element(token.tag);  // one of the parser's own tags, never the model's text
  const start = token.attrGet("start");
  const style = token.attrGet("style");
  if (start !== null) node.start = start;
  if (style) node.dataset.align = style.replace("text-align:", "");
  parent.append(token.tag === "table" ? element("div", {className: "table"}, node) : node);
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim().split(/\s/)[0], token.content.replace(/\n$/, ""));
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "image":
      return link(token.attrGet("src"), token.content ? `Image: ${token.content}` : "Image");
    default:
      return token.content;
  }
}

/** Returns a link that shows its address on hover. Other addresses than the web's and mail's give plain text. */
function link(address, ...children) {
  if (!LINK.test(address)) return element("span", {}, ...children);
  return element("a", {href: address, title: address, target: "_blank", rel: "noopener noreferrer"}, ...children);
}

function codeBlock(language, code) {
  const copy = element("button", {className: "quiet", value: "copy-code"}, "Copy");
  const header = element("header", {}, element("span", {}, language), copy);
  const body = element("pre", {tabIndex: 0}, element("code", {}, code));
  return element("div", {className: "code", dir: "ltr"}, header, body);
}
