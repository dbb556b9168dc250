// These helpers build the page. Text reaches it as text nodes alone, so a name or a label is never markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @type {(className: string, ...children: (Node | string)[]) => HTMLDivElement} */
export const box = (className, ...children) => element("div", { className }, ...children);

/** @type {(text: string, onclick: () => unknown, more?: Partial<HTMLButtonElement>) => HTMLButtonElement} */
export const button = (text, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, text);

/** @type {(...children: (Node | string)[]) => HTMLParagraphElement} */
export const hint = (...children) => element("p", { className: "hint" }, ...children);

/** @type {(choices: [string, string][], value: string, label: string) => HTMLSelectElement} */
export function menu(choices, value, label) {
  const made = element("select", { ariaLabel: label }, ...choices.map(([value, text]) => element("option", { value }, text)));
  return Object.assign(made, { value });
}

/** Write seconds as 1:02:03.4 or 2:03.4. @param {number} seconds */
export function clock(seconds) {
  const tenths = Math.round(10 * seconds);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${`${minutes}`.padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Turn one of the server's messages into a sentence. @param {unknown} error */
export function sentence(error) {
  const text = error instanceof Error ? error.message : `${error}`;
  const start = /^[a-z]+[ ']/.test(text) ? text[0].toUpperCase() : text[0]; // a file's name keeps its case
  return start + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
}

/** @param {unknown} error */
export const problem = (error) => element("p", { className: "error", role: "alert" }, sentence(error));

/** Show a message above every view in place of the last of this name, or without content remove that. */
export function notice(/** @type {string} */ name, /** @type {(Node | string)[]} */ ...content) {
  document.getElementById(`notice-${name}`)?.remove();
  if (content.length) byId("notices").append(element("div", { id: `notice-${name}` }, ...content));
}

/** @param {unknown} error */
export const complain = (error) => notice("error", sentence(error), button("Dismiss", () => notice("error")));

const PALETTE = [0x2a6fd6, 0xe8710a, 0x1e9150, 0xd23b3b, 0x8e5bd0, 0x96613f, 0xd650a5, 0x85850f, 0x0f95a8, 0x5a6472];

/** Return the nth colour as [red, green, blue]. Each further ten are lighter or darker. @param {number} n */
export function rgb(n) {
  const [towards, share] = [[0, 0], [255, 0.45], [0, 0.45]][Math.floor(n / PALETTE.length) % 3];
  return [16, 8, 0].map((shift) => Math.round(((PALETTE[n % PALETTE.length] >> shift) & 255) * (1 - share) + towards * share));
}

/** @param {number[]} channels */
export const css = (channels) => `rgb(${channels.join(" ")})`;

/** @param {string} colour */
export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

/** @type {(data: Blob, name: string) => void} */
export function download(data, name) {
  const href = URL.createObjectURL(data);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
