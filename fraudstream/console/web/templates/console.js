// Keys, confirmations and live refresh. Every page works without them.
const rows = () => [...document.querySelectorAll("[data-row]")];

addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, select, input:not([type=checkbox])");
  if (typing && event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
  if (typing && event.key === "Escape") event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { j: 1, k: -1 }[event.key];
  if (step) return rows()[Math.max(0, rows().indexOf(document.activeElement) + step)]?.focus();
  const target = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!target || event.repeat) return;
  event.preventDefault();
  target.matches("textarea, input") ? target.focus() : target.click();
});

addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

addEventListener("change", (event) => {
  if (event.target.matches("[data-filters] select")) event.target.form.requestSubmit();
});

async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const old of document.querySelectorAll("[data-live]")) {
    const current = fresh.getElementById(old.id);
    if (current.innerHTML === old.innerHTML) continue;
    const focused = old.contains(document.activeElement) && document.activeElement.id;
    old.replaceWith(current);
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

async function keepLive(seconds) {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, 1000 * seconds));
    if (document.hidden) continue;
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
}

const live = document.querySelector("[data-live]");
if (live) keepLive(live.dataset.live);
