// Changes of the marks wait in a queue until the server says that they are on disk. They can be undone.

import { Refusal, get, pause, post } from "./api.js";
import { button, complain, counted, css, notice, rgb, sentence } from "./dom.js";
import { keep, kept } from "./state.js";

/**
 * @typedef {{video: string, label: string, start: number | null, end: number | null, cells?: string[]}} Mark
 * @typedef {{remove?: Mark[], add?: Mark[], over?: Mark[], forget?: Mark[], onto?: "undo" | "redo"}} Change `onto` is the stack that gets its inverse.
 * @typedef {{table: string, videos: number, labels: [string, number][], marks: Mark[], missing: Mark[]}} Summary
 */

export const KEYS = "1234567890qwertyuiopasdfghjklzxcvbnm";
const KEPT_STEPS = 200;

/** It sends "queued" at each change, and "saved" at each answer. */
export const events = new EventTarget();
/** @type {Change[]} */
export const queue = kept("queue");
/** @type {Promise<void> | null} */
let sending = null;
let table = "";

/** @type {(name: string, change: Change) => void} */
const stack = (name, change) => keep(name, [...kept(name), change].slice(-KEPT_STEPS));

async function send() {
  while (queue.length) {
    const [next] = queue;
    try {
      const { removed, added } = await (await post("marks", next)).json();
      if (next.onto && removed.length + added.length) stack(next.onto, { remove: added, add: removed });
      for (const later of queue) later.over?.push(...added); // such as what is left of a mark that was cut
      events.dispatchEvent(new CustomEvent("saved", { detail: { removed, added } }));
    } catch (error) {
      if (!(error instanceof Refusal) || !error.status || error.status >= 500) {
        notice("unsaved", `${counted(queue.length, "change")} not saved yet. ${sentence(error)} This tab keeps trying.`);
        await pause(1000);
        continue;
      }
      complain(error);
    }
    queue.shift();
    keep("queue", queue);
    events.dispatchEvent(new Event("queued"));
  }
  notice("unsaved");
}

/** Resolve once every change so far has been answered. */
export const flush = () => (sending ??= send().finally(() => (sending = null)));

/** @param {Change} wanted */
export function change(wanted) {
  if (!wanted.onto) keep("redo", []);
  queue.push({ onto: "undo", ...wanted });
  keep("queue", queue);
  events.dispatchEvent(new Event("queued"));
  return flush();
}

/** @param {"undo" | "redo"} name */
export async function step(name) {
  await flush();
  const steps = kept(name);
  if (!steps.length) return;
  keep(name, steps.slice(0, -1));
  await change({ ...steps.at(-1), onto: name === "undo" ? "redo" : "undo" });
}

/** Return the labels in the order of their keys, which stays the same for a table. @returns {string[]} */
export const labels = () => JSON.parse(localStorage.getItem(`labels of ${table}`) ?? "[]");

/** @param {string[]} names */
export function setLabels(names) {
  const distinct = new Map(names.toReversed().map((name) => [name.toLowerCase(), name]));
  localStorage.setItem(`labels of ${table}`, JSON.stringify([...new Set(names.map((name) => distinct.get(name.toLowerCase())))]));
}

/** @param {string} label */
export const colourOf = (label) => (labels().includes(label) ? css(rgb(labels().indexOf(label))) : "#777");

/** Read the table as it is now, with the marks of a video if its key is given. @type {(key?: string, signal?: AbortSignal) => Promise<Summary>} */
export async function read(key, signal) {
  /** @type {Summary} */
  const summary = await get(key ? `marks?video=${key}` : "marks", signal);
  const { missing } = summary;
  table = summary.table;
  setLabels([...labels(), ...summary.labels.map(([name]) => name)]);
  const settle = (/** @type {Change} */ how) => () => (notice("missing"), change(how));
  const choices = [button("Put back", settle({ add: missing })), button("I deleted them", settle({ forget: missing }))];
  const text = `${table} lacks ${counted(missing.length, "mark")} made here. A spreadsheet may have saved an older copy over it.`;
  notice("missing", ...(missing.length ? [text, ...choices] : []));
  return summary;
}

addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
flush();
