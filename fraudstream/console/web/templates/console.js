// Drafts, keys, confirmations and live refresh. Every page works without them.
const { address, user, secret, submission, outcome } = document.body.dataset;
const all = (selector) => [...document.querySelectorAll(selector)];

// What this tab remembers for its user. It outlasts a sign-in that expires, but not a sign-out.
const memory = {
  get: (key) => JSON.parse(sessionStorage.getItem(`${user} ${key}`)),
  set: (key, value) => sessionStorage.setItem(`${user} ${key}`, JSON.stringify(value)),
  change: (key, change) => memory.set(key, change(memory.get(key) ?? {})),
};

// A reload must neither send a form again nor repeat its notice, and Back must not show an outdated page.
if (user && address) history.replaceState(null, "", address + location.hash);
addEventListener("pageshow", (event) => event.persisted && location.reload());

// Drafts: the changed fields of each form with `data-draft`, and the `seen` values that they began from.
const isTick = (field) => field.type === "checkbox";
const fieldKey = (field) => (isTick(field) ? `${field.name}=${field.value}` : field.name);
const draftKey = (form) => `draft ${form.dataset.draft}`;

// A browser writes its session storage to disk. So a text that may hold a card number or an e-mail address is encrypted
// with the user's secret, which only their pages have. Without TLS a browser cannot encrypt, and the text is not kept.
const SENSITIVE = /(\d\D{0,3}){12}|@/;
const toBase64 = (bytes) => btoa(Array.from(new Uint8Array(bytes), (byte) => String.fromCharCode(byte)).join(""));
const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

async function cipher(operation, iv, data) {
  const key = await crypto.subtle.importKey("raw", fromBase64(secret), "AES-GCM", false, [operation]);
  return crypto.subtle[operation]({ name: "AES-GCM", iv }, key, data);
}

async function encrypt(text) {
  const iv = crypto.getRandomValues(new Uint8Array(12));
  return [iv, await cipher("encrypt", iv, new TextEncoder().encode(text))].map(toBase64);
}

const decrypt = async (parts) => new TextDecoder().decode(await cipher("decrypt", ...parts.map(fromBase64)));

async function keep(field) {
  if (!field.form?.dataset.draft || !field.name || ["password", "file"].includes(field.type)) return;
  const typed = field.value;
  let value = isTick(field) ? field.checked : typed;
  if (field.matches("textarea, input:not([type])") && SENSITIVE.test(typed)) value = await encrypt(typed).catch(() => undefined);
  // Typing may have gone on meanwhile.
  if (field.value !== typed) return;
  memory.change(draftKey(field.form), (draft) => ({ seen: field.form.elements.seen?.value, ...draft, [fieldKey(field)]: value }));
}

function restore(form) {
  if (outcome === "Stale") memory.change(draftKey(form), ({ seen, ...draft }) => ({ ...draft, seen: form.elements.seen?.value }));
  const draft = memory.get(draftKey(form)) ?? {};
  for (const field of form.elements) {
    const value = draft[fieldKey(field)];
    if (value === undefined) continue;
    if (field.type === "radio") field.checked = field.value === value;
    else if (isTick(field)) field.checked = value;
    else if (field.name === "seen") field.value = JSON.stringify({ ...JSON.parse(field.value), ...JSON.parse(value) });
    else if (Array.isArray(value)) decrypt(value).then((text) => (field.value = text), () => {});
    else field.value = value;
  }
}

addEventListener("input", (event) => keep(event.target));
addEventListener("click", ({ target }) => target.matches("[data-cancel]") && memory.set(draftKey(target.closest("form")), null));

// A form that was accepted has used up its draft, or only the field that its button names in `data-uses`.
const sent = memory.get("sent");
if (outcome === "Done" && sent?.draft) memory.change(sent.draft, ({ [sent.uses]: used, ...rest }) => (sent.uses ? rest : {}));
memory.set("sent", null);
all("form[data-draft]").forEach(restore);

// The place on a page: its scroll position after a form, and the row that had the focus.
const rows = () => all("[data-row]");
if (outcome && sent?.path === location.pathname) scrollTo(0, sent.scroll);
document.querySelector("[data-result]")?.scrollIntoView();

addEventListener("focusin", ({ target }) => {
  if (target.matches("a[data-row]")) memory.set(`row ${address}`, { id: target.id, index: rows().indexOf(target) });
});
const place = memory.get(`row ${address}`);
if (place && !outcome) (document.getElementById(place.id) ?? rows()[place.index] ?? rows().at(-1))?.focus();

// The menu leads back to the place in the queue, from any page.
const queue = document.querySelector('[data-key="q"]');
if (location.pathname === "/") memory.set("queue", address);
else if (queue && !queue.search) queue.href = memory.get("queue") || "/";

// The second half of a double click may land on the page that follows, where the same button acts on something else.
let last = outcome === "Done" ? sent : null;
addEventListener("input", () => (last = null));
addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  const { confirm: question, uses } = submitter?.dataset ?? {};
  const button = submitter?.textContent;
  const isDouble = last && last.button === button && Date.now() - last.time < 500;
  if (isDouble || submitter?.formMethod === "dialog" || (question && !confirm(question))) return event.preventDefault();
  if (form.matches("[data-sign-out]")) return sessionStorage.clear();
  last = { button, time: Date.now(), draft: form.dataset.draft && draftKey(form), uses, path: location.pathname, scroll: scrollY };
  memory.set("sent", last);
});

addEventListener("change", (event) => {
  if (event.target.matches("[data-filters] select")) event.target.form.requestSubmit();
});

addEventListener("click", (event) => event.target.closest("[data-dismiss]")?.parentElement.remove());

addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, select, input:not([type=checkbox])");
  if (typing && event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.target.form.requestSubmit(document.getElementById(event.target.dataset.button ?? ""));
  }
  if (typing && event.key === "Escape") event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target.matches("input[data-row]")) return event.target.closest("tr").querySelector("a").click();
  const step = { j: 1, k: -1 }[event.key];
  if (step) return rows()[Math.max(0, rows().indexOf(document.activeElement) + step)]?.focus();
  // The page's own use of a key comes after the menu's.
  const target = all(`[data-key="${CSS.escape(event.key)}"]`).at(-1);
  if (!target || event.repeat) return;
  event.preventDefault();
  target.matches("textarea, input, select") ? target.focus() : target.click();
});

const NO_ANSWER = "The console does not answer.";

async function load(source) {
  const response = await fetch(source);
  if (response.redirected) location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { page, problem: response.ok ? null : (page.querySelector("[role=alert]")?.textContent ?? NO_ANSWER) };
}

// Replaces the parts with `data-live`. It returns why it could not, if so.
async function refresh() {
  const { page: fresh, problem } = await load(location.href);
  if (problem) return problem;
  for (const old of all("[data-live]")) {
    const current = fresh.getElementById(old.id);
    if (current.innerHTML.replaceAll(fresh.body.dataset.submission, "") === old.innerHTML.replaceAll(old.dataset.submission ?? submission, "")) continue;
    current.dataset.submission = fresh.body.dataset.submission;
    const focused = old.contains(document.activeElement) && document.activeElement;
    const index = rows().indexOf(focused);
    old.replaceWith(current);
    if (focused) (document.getElementById(focused.id) ?? rows()[index])?.focus({ preventScroll: true });
  }
}

async function keepLive(seconds) {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, 1000 * seconds));
    if (document.hidden) continue;
    const problem = await refresh().catch(() => NO_ANSWER);
    Object.assign(document.getElementById("stale"), { hidden: !problem, textContent: problem ? `This page may be out of date. ${problem}` : "" });
  }
}

const live = document.querySelector("[data-live]");
if (live) keepLive(live.dataset.live);

// A part with `data-load` comes from a page of its own.
all("[data-load]").forEach(async (part) => {
  const fresh = await load(part.dataset.load).catch(() => null);
  part.replaceChildren(...(fresh?.page.getElementById(part.id)?.childNodes ?? [fresh?.problem ?? NO_ANSWER]));
});
