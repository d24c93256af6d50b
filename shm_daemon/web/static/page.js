// Polls the daemon: every rig's status each second, and the selected rig's panels less often.

import { readAddress, updateAddress } from "./address.js";
import { downloadCapture, downloadFile, getJson, makeRigPath } from "./api.js";
import { openBaselinesDialog } from "./baselines.js";
import { isCommandAvailable, openCommandDialog } from "./commands.js";
import {
  createElement,
  getById,
  reconcileChildren,
  restoreFocus,
  setNotice,
  setText,
} from "./dom.js";
import {
  formatDuration,
  formatLocalTime,
  formatTimeOfDay,
  getUtcOffsetS,
  parseLocalTime,
} from "./format.js";
import { renderOpenAlarms, renderTiles } from "./overview.js";
import { renderPanels } from "./panels.js";
import { STATUS_TIMEOUT_MS, fetchStatus, lastResponse, listStatuses } from "./status.js";

const STATUS_INTERVAL_MS = 1000;
const PANELS_INTERVAL_MS = 2500;
const PANELS_TIMEOUT_MS = 20_000;
const MAX_EPOCH_S = 1e11; // as the daemon accepts
const DEFAULT_SPAN_S = "3600";
const PRESENT = { article: null, start_s: null, end_s: null, cursor_s: null }; // for `updateAddress`

let hasPollFailed = false;
let lastView = null; // with its `article`
let displayedRig = readAddress().rig;
let zoomRevision = 0; // a new one resets every figure's zoom
let isZoomingRange = false; // whether a zoom of the evidence is changing the address
let lastRangeKey = "";
let lastRefreshKey = "";
let latestRequestId = 0;
let panelsTimer;

const getSelectedStatus = () =>
  listStatuses().find((status) => encodeURIComponent(status.rig) === readAddress().rig);

/** Return the query of a view or a report. */
function makeQuery() {
  const { parameters } = readAddress();
  parameters.set("utc_offset_s", getUtcOffsetS());
  if (lastView?.channel) parameters.set("previous_channel", lastView.channel);
  return parameters;
}

async function pollStatus() {
  try {
    await fetchStatus();
    hasPollFailed = false;
  } catch {
    hasPollFailed = true;
  }
  setTimeout(pollStatus, STATUS_INTERVAL_MS);
  if (lastResponse && !getSelectedStatus()) {
    const statuses = listStatuses();
    const getUrgency = ({ condition, alarms }) =>
      (condition === "alarmed") + 2 * alarms.some((alarm) => alarm.level === "critical");
    const [{ rig }] = statuses.toSorted((a, b) => getUrgency(b) - getUrgency(a));
    location.replace(`#${encodeURIComponent(rig)}`);
  }
  renderStatus();
  refreshPanelsIfChanged();
}

/** Display everything that depends on the last status and on its age. */
function renderStatus() {
  const ageMs = lastResponse ? Math.abs(Date.now() - lastResponse.receivedMs) : Infinity;
  // A hidden tab's timers are throttled, so there only a failed request shows an outage.
  const isDisconnected =
    !lastResponse || (ageMs > STATUS_TIMEOUT_MS && (hasPollFailed || !document.hidden));
  renderConnection(isDisconnected, ageMs);
  if (!lastResponse) return;
  const focusedElement = document.activeElement;
  const nowS = lastResponse.time_s + ageMs / 1000;
  const status = getSelectedStatus();
  const selectedRig = status?.rig;
  renderTiles(listStatuses(), { nowS, isDisconnected, selectedRig });
  renderOpenAlarms(listStatuses(), isDisconnected);
  setNotice(getById("stream"), describeStreamErrors(lastResponse.rigs[selectedRig]));
  getById("detail").classList.toggle("outdated", isDisconnected || !getById("stale").hidden);
  for (const button of document.querySelectorAll("[data-command]")) {
    button.disabled = isDisconnected;
    button.hidden = !status || !isCommandAvailable(button.dataset.command, status);
  }
  getById("list-baselines").disabled = isDisconnected;
  restoreFocus(focusedElement);
}

function renderConnection(isDisconnected, ageMs) {
  const isConnecting = getById("sign-in").open || (!lastResponse && !hasPollFailed);
  const duration = lastResponse ? ` for ${formatDuration(ageMs / 1000)}` : "";
  const outage = `No answer from the daemon${duration}. It may not be monitoring the rigs.`;
  setNotice(getById("outage"), isDisconnected && !isConnecting ? outage : "");
  setText(
    getById("connection"),
    isDisconnected ? "Not connected" : `Live · ${formatTimeOfDay(lastResponse.time_s)}`,
  );
}

/** Return the counts of gaps and rejected messages in a rig's `entry`; "" if both are zero. */
function describeStreamErrors(entry) {
  if (!entry?.status.gaps && !entry?.vitals.rejected) return "";
  const { status, vitals, last_rejection: lastRejection } = entry;
  const counts = `Gaps in the data: ${status.gaps}. Rejected messages: ${vitals.rejected}.`;
  return lastRejection ? `${counts} Last ${lastRejection}` : counts;
}

/** Refresh at once if the rig, its article or an alarm's state has changed. */
function refreshPanelsIfChanged() {
  const status = getSelectedStatus();
  // Not the messages: their figures change with each window, and a refresh aborts the last one.
  const alarmStates = status?.alarms.map(({ id, state }) => [id, state]);
  const refreshKey = JSON.stringify([location.hash, status?.rig, status?.article, alarmStates]);
  if (refreshKey !== lastRefreshKey) refreshPanels();
  lastRefreshKey = refreshKey;
}

/** Fetch and display the panels, and schedule the next refresh. A later call supersedes it. */
async function refreshPanels() {
  const requestId = ++latestRequestId;
  clearTimeout(panelsTimer);
  const status = getSelectedStatus();
  if (status && !document.hidden) {
    const query = makeQuery();
    getById("detail").hidden = false;
    setText(getById("rig-name"), status.rig);
    try {
      const view = await getJson(makeRigPath(status.rig, `view?${query}`), PANELS_TIMEOUT_MS);
      if (requestId !== latestRequestId) return;
      setNotice(getById("stale"), "");
      await renderView(status, view);
    } catch (error) {
      if (requestId !== latestRequestId) return;
      setNotice(getById("stale"), `These figures are out of date (${error.message}).`);
    }
  }
  if (requestId === latestRequestId) panelsTimer = setTimeout(refreshPanels, PANELS_INTERVAL_MS);
}

function renderView(status, view) {
  const { rig } = status;
  const article = readAddress().parameters.get("article") ?? status.article;
  lastView = { ...view, article };
  renderMenu(getById("article"), view.articles, article);
  const others = view.articles.filter((name) => name !== article);
  renderMenu(getById("compared"), ["", ...others], view.compared_article ?? "");
  getById("compared").parentElement.hidden = !others.length;
  renderMenu(getById("channel"), view.channels, view.channel);
  const scrollToFigure = () =>
    document.querySelector(".spectrum")?.scrollIntoView({ block: "center" });
  return renderPanels(view.panels, {
    zoomKey: JSON.stringify([rig, article, zoomRevision]),
    onSelectTime(timeS, isInTable) {
      updateAddress({ cursor_s: timeS });
      if (isInTable) scrollToFigure();
    },
    onSelectRange(rangeS) {
      const [start_s, end_s] = rangeS?.map((timeS) => timeS.toFixed(3)) ?? [null, null];
      const previousHash = location.hash;
      updateAddress({ start_s, end_s });
      isZoomingRange = location.hash !== previousHash;
    },
    rowActions: {
      sensors: {
        columnIndex: 0,
        tooltip: "Show this channel's figures",
        onClick(channel) {
          updateAddress({ channel });
          scrollToFigure();
        },
      },
      alarms: {
        columnIndex: 4,
        tooltip: "Download the signal around this alarm",
        onClick: (alarmId, button) => downloadCapture(button, rig, alarmId),
      },
    },
  });
}

function renderMenu(menu, names, selectedName) {
  reconcileChildren(menu, names, {
    getKey: (name) => name,
    create: (name) => createElement("option", { value: name, textContent: name || "no article" }),
  });
  if (menu.value !== selectedName) menu.value = selectedName;
}

/** Set the time controls from the address, and announce a view that is not the present. */
function renderAddress() {
  const { parameters } = readAddress();
  const formatParameter = (name) => {
    const timeS = Number(parameters.get(name) ?? NaN);
    return Math.abs(timeS) < MAX_EPOCH_S ? formatLocalTime(timeS) : "";
  };
  getById("span").value = parameters.get("span_s") ?? DEFAULT_SPAN_S;
  for (const name of ["start_s", "end_s"]) {
    if (getById(name) !== document.activeElement) getById(name).value = formatParameter(name);
  }
  const hasReference = parameters.has("reference_s");
  setText(getById("reference"), hasReference ? "Remove reference" : "Keep spectrum as reference");
  const parts = [
    parameters.has("article") && `the article ${parameters.get("article")}`,
    (parameters.has("start_s") || parameters.has("end_s")) && "a fixed range",
    parameters.has("cursor_s") &&
      `the spectrum at ${formatParameter("cursor_s").replace("T", " ")}`,
  ].filter(Boolean);
  getById("past").hidden = !parts.length;
  setText(getById("past").querySelector("span"), `The panels show ${parts.join(", ")}.`);
}

function handleAddressChange() {
  const { rig, parameters } = readAddress();
  if (rig !== displayedRig) {
    lastView = null;
    renderPanels([]); // one rig's figures must not appear under another's name
  }
  displayedRig = rig;
  const rangeKey = ["span_s", "start_s", "end_s"].map((name) => parameters.get(name) ?? "").join();
  if (rangeKey !== lastRangeKey && !isZoomingRange) zoomRevision++;
  lastRangeKey = rangeKey;
  isZoomingRange = false;
  renderAddress();
  renderStatus();
  refreshPanelsIfChanged();
}

getById("article").onchange = ({ target: { value } }) =>
  updateAddress({ ...PRESENT, article: value === getSelectedStatus().article ? null : value });
getById("compared").onchange = ({ target: { value } }) =>
  updateAddress({ compared_article: value || null });
getById("channel").onchange = (event) => updateAddress({ channel: event.target.value });
getById("span").onchange = (event) =>
  updateAddress({ span_s: event.target.value, start_s: null, end_s: null });
for (const input of [getById("start_s"), getById("end_s")]) {
  input.onchange = () =>
    updateAddress({ [input.id]: input.value ? parseLocalTime(input.value) : null });
}
getById("past").querySelector("button").onclick = () => updateAddress(PRESENT);
getById("reference").onclick = () => {
  const view = readAddress().parameters.has("reference_s") ? null : lastView;
  updateAddress({ reference_article: view?.article ?? null, reference_s: view?.cursor_s ?? null });
};
getById("list-baselines").onclick = () => openBaselinesDialog(getSelectedStatus());
getById("report").onclick = (event) => {
  downloadFile(event.target, makeRigPath(getSelectedStatus().rig, `report?${makeQuery()}`));
};
for (const button of document.querySelectorAll("[data-command]")) {
  button.onclick = () => openCommandDialog(getSelectedStatus().rig, button.dataset.command);
}
onhashchange = handleAddressChange;
document.onvisibilitychange = () => {
  renderStatus();
  refreshPanels();
};
setInterval(renderStatus, STATUS_INTERVAL_MS); // also while a request hangs
handleAddressChange();
pollStatus();
