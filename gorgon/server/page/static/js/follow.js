/** Keeps the end of the chat in view, until the reader scrolls up. A change of size alone never ends that. */

import {$} from "./dom.js";

const SLACK_PX = 4;  // for fractions of a pixel
const scroller = $("scroller");
let follows = true;
let lastTop = 0;

export function setUpFollowing() {
  scroller.onscroll = check;
  $("latest").onclick = () => {
    follow();
    scroller.focus();
  };
  const sizes = new ResizeObserver(() => {
    check();  // a scroll's event may come a frame after it
    if (follows) follow();
  });
  sizes.observe(scroller);
  sizes.observe($("transcript"));
}

export function follow() {
  scroller.scrollTop = scroller.scrollHeight;
  check();
}

export function stopFollowing() {
  follows = false;
}

function check() {
  const top = scroller.scrollTop;
  if (scroller.scrollHeight - top - scroller.clientHeight < SLACK_PX) follows = true;
  else if (top < lastTop) follows = false;
  lastTop = top;
  $("latest").hidden = follows;
}
