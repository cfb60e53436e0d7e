"use strict";
// The page reads well without this script. It adds the page's age, the filter, sorting, zoom and the keyboard.

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

const STALE_AFTER_MINUTES = 15;
const MOST_ZOOM = 16;
const CONFIRMS_FOR_MS = 3000;

// The page's age

function inWords(minutes) {
  const format = new Intl.RelativeTimeFormat("en");
  if (minutes < 1) return "just now";
  if (minutes < 120) return format.format(-minutes, "minute");
  if (minutes < 48 * 60) return format.format(-Math.floor(minutes / 60), "hour");
  return format.format(-Math.floor(minutes / (24 * 60)), "day");
}

function showAge() {
  const minutes = Math.floor((Date.now() - Date.parse(one("#made").dateTime)) / 60000);
  const isStale = minutes >= STALE_AFTER_MINUTES;
  one("#age").textContent = `(${inWords(minutes)})`;
  one("#stale-age").textContent = inWords(minutes);
  one("#stale").hidden = !isStale;
  document.body.classList.toggle("is-stale", isStale);
}

// A chosen run

function readLine([id, [lane, part, tone, result, time, took, isStep]]) {
  return [id, { id, lane, part, tone, result, time, took, isStep }];
}

const LINES = new Map(Object.entries(JSON.parse(one("#lines").textContent)).map(readLine));

const addressOfList = (lane) => `#runs-${encodeURIComponent(lane)}`;

function fill(element, line) {
  all("[data-field]", element).forEach((place) => (place.textContent = line[place.dataset.field] ?? ""));
  all("[data-if]", element).forEach((place) => (place.hidden = !line[place.dataset.if]));
  all(".state", element).forEach((place) => (place.className = `state ${line.tone}`));
  return element;
}

// The command for all the open failures of a job or a batch.
function remedyOfLane(lane) {
  const group = all("#failures [data-lane]").find((each) => each.dataset.lane === lane);
  return group && one(".all .remedy", group);
}

function showRemedy(panel, remedy) {
  one(".for-remedy", panel).replaceChildren(remedy?.cloneNode(true) ?? "");
  all(".copy", panel).forEach((button) => (button.textContent = "Copy"));
}

function shortPanel(id) {
  const line = LINES.get(id);
  if (!line) return fill(one("#missing-run"), { id });
  const isOpen = line.tone === "bad" && !line.isStep;
  const ownRemedy = one(`#failures [data-run="${id}"] .remedy`);
  showRemedy(one("#other-run"), ownRemedy ?? (isOpen ? remedyOfLane(line.lane) : null));
  one("#other-run .list").href = addressOfList(line.lane);
  return fill(one("#other-run"), line);
}

// Open failures come first, and then the newest.
function listPanel(address) {
  const lane = new URLSearchParams(`lane=${address}`).get("lane");
  const isBad = (line) => line.tone === "bad";
  const lines = [...LINES.values()].filter((line) => line.lane === lane && !line.isStep);
  lines.sort((a, b) => isBad(b) - isBad(a) || b.id - a.id);
  const rows = lines.map((line) => {
    const row = fill(one("#run-row").content.cloneNode(true), line);
    one("a", row).href = `#run-${line.id}`;
    return row;
  });
  one("#run-list h2").textContent = `Runs of ${lane}`;
  showRemedy(one("#run-list"), remedyOfLane(lane));
  one("#run-list tbody").replaceChildren(...rows);
  return one("#run-list");
}

function panelAt(hash) {
  if (/^#run-\d+$/.test(hash)) return one(hash) ?? shortPanel(hash.replace("#run-", ""));
  return hash.startsWith("#runs-") ? listPanel(hash.replace("#runs-", "")) : null;
}

// Each panel is an entry in the browser's history, so that Back goes up one level.
// The entry's state has its depth, which is 1 for a panel that was opened from the page.
const depth = () => history.state?.depth ?? 0;

function showPanelInAddress() {
  one("dialog[open]")?.close();
  hideTip();
  const hash = location.hash;
  const panel = panelAt(hash);
  if (!panel) return;
  if (depth() === 0) {
    // A shared link gets the page as the level above it.
    history.replaceState(null, "", location.href.split("#")[0]);
    history.pushState({ depth: 1 }, "", hash);
  }
  one(".back", panel).hidden = depth() === 1;
  panel.showModal();
  panel.scrollTop = history.state.scrolled ?? 0;
}

function openPanel(hash) {
  const current = one("dialog[open]");
  if (current && hash === location.hash) return;
  if (current) history.replaceState({ depth: depth(), scrolled: current.scrollTop }, "");
  history.pushState({ depth: depth() + 1 }, "", hash);
  showPanelInAddress();
}

function leavePanelAddress() {
  if (!one("dialog[open]") && depth() > 0) history.go(-depth());
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    isCopied = document.execCommand("copy"); // without HTTPS there is no `clipboard`
  }
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), CONFIRMS_FOR_MS);
}

function setUpLists() {
  for (const name of all(".lane[data-name] > :first-child, #jobs tbody th")) {
    const open = () => openPanel(addressOfList(name.parentElement.dataset.name));
    name.classList.add("opens-list");
    name.addEventListener("click", open);
  }
  const lanes = new Set([...LINES.values()].map((line) => line.lane));
  for (const band of all(".lane .band[href]")) {
    const lane = band.closest(".lane").dataset.name;
    if (lanes.has(lane)) band.href = addressOfList(lane);
  }
}

function setUpRuns() {
  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#run"]');
    if (link) {
      event.preventDefault();
      openPanel(link.getAttribute("href"));
    } else if (event.target.matches(".copy")) {
      copyCommand(event.target);
    } else if (event.target.matches(".back")) {
      history.back();
    } else if (event.target.matches("dialog, .close")) {
      // Only the backdrop counts as the dialog itself, since the article fills it.
      event.preventDefault();
      event.target.closest("dialog").close();
    }
  });
  all("dialog").forEach((dialog) => dialog.addEventListener("close", leavePanelAddress));
  addEventListener("popstate", showPanelInAddress);
  setUpLists();
  showPanelInAddress();
}

// The timeline

function showTip(mark) {
  const tip = one("#tip");
  tip.textContent = mark.getAttribute("aria-label");
  tip.hidden = false;
  const place = mark.getBoundingClientRect();
  const middle = (Math.max(place.left, 0) + Math.min(place.right, innerWidth)) / 2;
  const mostLeft = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(middle - tip.offsetWidth / 2, mostLeft))}px`;
  tip.style.top = `${Math.max(4, place.top - tip.offsetHeight - 8)}px`;
}

function hideTip() {
  one("#tip").hidden = true;
}

function showTipOfFocus() {
  // A finger leaves the focus on a mark too, but only the keyboard's focus keeps the tip.
  const mark = one(".lane .mark:focus-visible");
  const top = mark?.getBoundingClientRect().top;
  if (top > 0 && top < innerHeight) showTip(mark);
  else hideTip();
}

function shownLanes() {
  return all(".lane[data-name]").filter((lane) => !lane.closest("[hidden], details:not([open])"));
}

// The timeline is one stop for the Tab key, however many runs it has.
function makeTabStop(mark) {
  all('.mark[tabindex="0"]').forEach((other) => (other.tabIndex = -1));
  if (mark) mark.tabIndex = 0;
}

function resetTabStop() {
  const [lane] = shownLanes();
  makeTabStop(lane && one(".mark", lane));
}

function nearestIn(lane, mark) {
  const distance = (other) => Math.abs(other.offsetLeft - mark.offsetLeft);
  return lane && all(".mark", lane).sort((a, b) => distance(a) - distance(b))[0];
}

function moveByKey(event) {
  if (!event.target.matches(".mark") || event.altKey || event.ctrlKey || event.metaKey) return;
  const mark = event.target;
  const lane = mark.closest(".lane");
  const marks = all(".mark", lane);
  const lanes = shownLanes();
  const moves = {
    ArrowLeft: () => marks[marks.indexOf(mark) - 1],
    ArrowRight: () => marks[marks.indexOf(mark) + 1],
    ArrowUp: () => nearestIn(lanes[lanes.indexOf(lane) - 1], mark),
    ArrowDown: () => nearestIn(lanes[lanes.indexOf(lane) + 1], mark),
    Home: () => marks[0],
    End: () => marks.at(-1),
  };
  if (event.key === "Escape") hideTip();
  if (event.key in moves) {
    event.preventDefault();
    moves[event.key]()?.focus();
  }
}

function setUpZoom(timeline) {
  let zoom = 1;
  function zoomBy(factor) {
    // Now stays where it is. If it is out of view, the time in the middle does.
    const grid = one(".grid");
    const view = timeline.clientWidth - grid.offsetLeft;
    const now = one(".now", grid).offsetLeft - timeline.scrollLeft;
    const fixed = now >= 0 && now <= view ? now : view / 2;
    const share = (timeline.scrollLeft + fixed) / grid.offsetWidth;
    zoom *= factor;
    timeline.style.setProperty("--zoom", zoom);
    timeline.classList.toggle("zoomed", zoom >= 4);
    timeline.scrollLeft = share * grid.offsetWidth - fixed;
    one("#zoom-in").disabled = zoom >= MOST_ZOOM;
    one("#zoom-out").disabled = zoom <= 1;
  }
  one("#zoom-in").addEventListener("click", () => zoomBy(2));
  one("#zoom-out").addEventListener("click", () => zoomBy(0.5));
}

function setUpTimeline(timeline) {
  for (const mark of all(".mark", timeline)) {
    mark.setAttribute("aria-label", `${mark.closest(".lane").dataset.name}: ${mark.title}`);
    mark.removeAttribute("title");
    mark.tabIndex = -1;
    if (!mark.href) mark.setAttribute("role", "img");
  }
  resetTabStop();
  timeline.addEventListener("keydown", moveByKey);
  timeline.addEventListener("focusin", (event) => {
    if (event.target.matches(".mark")) makeTabStop(event.target);
    if (event.target.matches(":focus-visible")) showTipOfFocus();
  });
  timeline.addEventListener("focusout", hideTip);
  timeline.addEventListener("mouseover", (event) => {
    if (event.target.matches(".mark")) showTip(event.target);
    else hideTip();
  });
  timeline.addEventListener("mouseleave", hideTip);
  addEventListener("pointerdown", (event) => {
    if (!event.target.matches(".mark")) hideTip();
  });
  all("details", timeline).forEach((fold) => fold.addEventListener("toggle", resetTabStop));
  addEventListener("scroll", showTipOfFocus, { capture: true, passive: true });
  setUpZoom(timeline);
  // Where the whole does not fit, as on a phone, begin with the hours before now in view.
  const now = one(".grid").offsetLeft + one(".grid .now").offsetLeft;
  timeline.scrollLeft = now - timeline.clientWidth * 0.8;
}

// The jobs

function filter() {
  const words = one("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const troubledOnly = one("#troubled-only").checked;
  const hasProblems = (element) => element.matches(".troubled") || one(".mark.bad", element);
  const matches = (element, text) =>
    words.every((word) => text.toLowerCase().includes(word)) && (!troubledOnly || hasProblems(element));

  const rows = all("#jobs tbody tr");
  const texts = new Map(rows.map((row) => [row.dataset.name, row.textContent]));
  rows.forEach((row) => (row.hidden = !matches(row, row.textContent)));
  for (const lane of all(".lane[data-name]")) {
    lane.hidden = !matches(lane, texts.get(lane.dataset.name) ?? lane.dataset.name);
  }
  const isFiltered = words.length > 0 || troubledOnly;
  all(".queue details").forEach((fold) => (fold.open = isFiltered));
  all(".queue summary").forEach((summary) => (summary.hidden = isFiltered));
  const shown = rows.filter((row) => !row.hidden).length;
  one("#job-count").textContent = isFiltered ? `${shown} of ${rows.length}` : rows.length;
  resetTabStop();
}

function sortBy(header) {
  const descending = header.getAttribute("aria-sort") === "ascending";
  all("#jobs thead th").forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const collator = new Intl.Collator("en", { numeric: true });
  const keyOf = (row) => row.cells[header.cellIndex].dataset.key ?? row.cells[header.cellIndex].textContent.trim();
  const rows = all("#jobs tbody tr");
  const known = rows.filter(keyOf).sort((a, b) => collator.compare(keyOf(a), keyOf(b)));
  if (descending) known.reverse();
  one("#jobs tbody").append(...known, ...rows.filter((row) => !keyOf(row)));
}

function setUpJobs() {
  for (const header of all("#jobs thead th")) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    button.addEventListener("click", () => sortBy(header));
    header.append(button);
  }
  // The timeline and the table each have the filter above them, and the two say the same.
  for (const [kind, property] of [["search", "value"], ["checkbox", "checked"]]) {
    const inputs = all(`.tools input[type="${kind}"]`);
    for (const input of inputs) {
      input.addEventListener("input", () => {
        inputs.filter((other) => other !== input).forEach((other) => (other[property] = input[property]));
        filter();
      });
    }
  }
}

document.documentElement.classList.add("scripted");
all("[data-needs-script]").forEach((element) => (element.hidden = false));
showAge();
setInterval(showAge, 10000);
one("#reload").addEventListener("click", () => location.reload());
setUpTimeline(one(".timeline"));
setUpJobs();
setUpRuns();
