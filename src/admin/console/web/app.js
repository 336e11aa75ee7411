// Choosing the page, and keeping it up to date while its tab is in view.

import { ApiError, get, hasCredentials, setCredentials } from "./api.js";
import { clusterPage } from "./cluster.js";
import { connectionsPage } from "./connections.js";
import { button, el, link, problem, select } from "./dom.js";
import { time } from "./format.js";
import { loginForm } from "./login.js";
import { routerPage } from "./router.js";
import { brokerPage, namespacePage, subscriptionsPage, tenantPage } from "./scope.js";
import { subscriptionPage } from "./subscription.js";
import { topicPage } from "./topic.js";

const REFRESH_MS = 2000;
const MAX_REST_MS = 5000;
/** The figures are marked stale once a refresh has taken this long. */
const LATE_MS = 3000;
const ROLE = "geminga-role";
const THEME = "geminga-theme";

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** Counts the pages shown, so that an earlier one knows to stop. */
let shown = 0;

/** @param {string} text */
function setTrouble(text) {
  part("trouble").textContent = text;
  part("trouble").hidden = text === "";
  part("page").classList.toggle("stale", text !== "");
}

function themeChoice() {
  const choice = select({ "": "System theme", light: "Light", dark: "Dark" });
  const apply = () => {
    document.documentElement.dataset.theme = choice.value;
  };
  choice.ariaLabel = "Theme";
  choice.value = localStorage.getItem(THEME) ?? "";
  choice.addEventListener("change", () => {
    localStorage.setItem(THEME, choice.value);
    apply();
  });
  apply();
  return choice;
}

/** @param {unknown} [refusal] */
function showLogin(refusal) {
  shown++;
  const { node, firstField } = loginForm(() => show(true), refusal);
  setCredentials(null);
  setTrouble("");
  document.title = "Geminga";
  part("about").textContent = "";
  part("pages").hidden = true;
  part("who").replaceChildren(themeChoice());
  part("page").replaceChildren(node);
  firstField.focus();
}

/** The page's address names the last role's topics, so the next role does not get it. */
function leavePage() {
  history.replaceState(null, "", "#/");
}

function logOut() {
  leavePage();
  sessionStorage.removeItem(ROLE);
  showLogin();
}

/** A role whose login has expired returns to its page, and any other role starts at the overview. @param {string | null} role */
function noteRole(role) {
  if (role === null || !hasCredentials()) return;
  if ((sessionStorage.getItem(ROLE) ?? role) !== role) leavePage();
  sessionStorage.setItem(ROLE, role);
}

/** @param {boolean} isSuperUser @returns {import("./dom.js").Part[]} */
function choosePage(isSuperUser) {
  let route = ["?"];
  try {
    route = location.hash.replace(/^#\/?/, "").split("/").map(decodeURIComponent);
  } catch {
    /* It is then no page. */
  }
  const [kind, name = "", subscription = ""] = route;
  document.title = [subscription || name.split("/").at(-1), "Geminga"].filter(Boolean).join(" · ");
  if (kind === "") return brokerPage(isSuperUser);
  if (kind === "cluster") return clusterPage();
  if (kind === "subscriptions") return subscriptionsPage();
  if (kind === "connections") return connectionsPage();
  if (kind === "tenant" && name) return tenantPage(name);
  if (kind === "namespace" && name) return namespacePage(name);
  if (kind === "topic" && name) return topicPage(name);
  if (kind === "router" && name) return routerPage(name);
  if (kind === "subscription" && subscription) return subscriptionPage(name, subscription);
  return [{ node: el("h1", {}, "There is no such page") }, { node: link("See all tenants and topics") }];
}

/** @param {any} broker */
function showHeader({ cluster, version, io, role }) {
  part("about").textContent = `${cluster} · version ${version} · ${io} I/O`;
  part("pages").hidden = false;
  const session =
    role === null
      ? []
      : [
          el("span", {}, role),
          hasCredentials() ? button("Log out", logOut) : button("Log in", () => showLogin()),
        ];
  part("who").replaceChildren(...session, themeChoice());
}

/** @param {boolean} takesFocus Whether the keyboard starts at the new page's heading. @param {any} broker */
function openPage(takesFocus, broker) {
  noteRole(broker.role);
  showHeader(broker);
  const parts = choosePage(broker.isSuperUser);
  part("page").replaceChildren(...parts.map((one) => one.node));
  const heading = part("page").querySelector("h1");
  heading?.setAttribute("tabindex", "-1");
  if (takesFocus) heading?.focus();
  return parts;
}

/** @param {boolean} takesFocus */
async function show(takesFocus) {
  const mine = ++shown;
  /** @type {import("./dom.js").Part[] | undefined} */
  let parts;
  let freshAt = "";
  /** @param {string} problem */
  const markStale = (problem) =>
    mine === shown && setTrouble(freshAt ? `${problem} What you see is from ${freshAt}.` : problem);
  for (let round = 0; mine === shown; round++) {
    const began = performance.now();
    // A broker that is paused or cut off gives no error for a long time.
    const late = setTimeout(() => markStale("The broker is slow to answer, or does not answer."), LATE_MS);
    let restMs = round ? REFRESH_MS : REFRESH_MS / 2;
    try {
      if (!parts) {
        const broker = await get("overview", { by: "namespace", count: 0 });
        if (mine !== shown) return;
        parts = openPage(takesFocus, broker);
      }
      if (round === 0 || !document.hidden) {
        await Promise.all(parts.map((one) => one.refresh?.()));
        freshAt = time(Date.now());
        if (mine === shown) setTrouble("");
      }
      // A page that is slow to load asks less often.
      restMs = Math.max(restMs, Math.min(10 * (performance.now() - began), MAX_REST_MS));
    } catch (error) {
      if (mine !== shown) return;
      const status = error instanceof ApiError ? error.status : undefined;
      if (status === 401) return showLogin(hasCredentials() ? error : undefined);
      if (!parts) part("page").replaceChildren();
      markStale(`${problem(error).textContent?.replace(/\.?$/, ".")}${status === 0 ? " Trying again." : ""}`);
    } finally {
      clearTimeout(late);
    }
    await new Promise((resolve) => setTimeout(resolve, restMs));
  }
}

addEventListener("hashchange", () => show(true));
part("who").replaceChildren(themeChoice());
show(false);
