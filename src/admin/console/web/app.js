// Logging in, choosing the page, and keeping it up to date while its tab is in view.

import { ApiError, get, hasCredentials, setCredentials } from "./api.js";
import { clusterPage } from "./cluster.js";
import { button, card, el, form, link, problem, quiet, select } from "./dom.js";
import { brokerPage, namespacePage, tenantPage } from "./scope.js";
import { subscriptionPage } from "./subscription.js";
import { routerPage, topicPage } from "./topic.js";

const REFRESH_MS = 2000;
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
  const [user, secret, fault] = [
    el("input", { autocomplete: "username", placeholder: "only with a password" }),
    el("input", { type: "password", required: true, autocomplete: "off" }),
    el("div", {}, refusal !== undefined && problem(refusal)),
  ];
  const submit = () => {
    const token = secret.value.trim();
    if (!user.value && !/^[!-~]+$/.test(token))
      return fault.replaceChildren(problem("That has characters which no token has."));
    const pair = String.fromCharCode(...new TextEncoder().encode(`${user.value}:${secret.value}`));
    setCredentials(user.value ? `Basic ${btoa(pair)}` : `Bearer ${token}`);
    show();
  };
  const login = card(
    "Log in",
    form(
      submit,
      quiet(
        "Use a token from geminga tokens create. You will see what its role may see, until this tab is closed.",
      ),
      el("div", { class: "controls" }, el("label", { class: "wide" }, "Token or password", secret)),
      el("div", { class: "controls" }, el("label", { class: "wide" }, "User", user)),
      fault,
      el("button", { class: "main", type: "submit" }, "Log in"),
    ),
  );
  login.classList.add("login");
  setCredentials(null);
  setTrouble("");
  part("about").textContent = "";
  part("who").replaceChildren(themeChoice());
  part("page").replaceChildren(login);
  secret.focus();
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
  if (kind === "tenant" && name) return tenantPage(name);
  if (kind === "namespace" && name) return namespacePage(name);
  if (kind === "topic" && name) return topicPage(name);
  if (kind === "router" && name) return routerPage(name);
  if (kind === "subscription" && subscription) return subscriptionPage(name, subscription);
  return [{ node: card("There is no such page", link("See all tenants and topics")) }];
}

/** @param {any} broker */
function showHeader({ cluster, version, io, role }) {
  part("about").textContent = `${cluster} · version ${version} · ${io} I/O`;
  const session =
    role === null
      ? []
      : [el("span", {}, role), button(hasCredentials() ? "Log out" : "Log in", () => showLogin())];
  part("who").replaceChildren(...session, themeChoice());
}

async function show() {
  const mine = ++shown;
  /** @type {import("./dom.js").Part[] | undefined} */
  let parts;
  for (let round = 0; mine === shown; round++) {
    const began = performance.now();
    try {
      if (!parts) {
        const broker = await get("overview", { by: "namespace", count: 0 });
        if (mine !== shown) return;
        showHeader(broker);
        parts = choosePage(broker.isSuperUser);
        part("page").replaceChildren(...parts.map((one) => one.node));
      }
      if (round === 0 || !document.hidden) await Promise.all(parts.map((one) => one.refresh?.()));
      if (mine === shown) setTrouble("");
    } catch (error) {
      if (mine !== shown) return;
      if (error instanceof ApiError && error.status === 401)
        return showLogin(hasCredentials() ? error : undefined);
      if (!parts) part("page").replaceChildren();
      setTrouble(
        `${problem(error).textContent}${error instanceof ApiError && error.status === 0 ? " Trying again." : ""}`,
      );
    }
    // A page that is slow to load asks less often.
    await new Promise((resolve) =>
      setTimeout(
        resolve,
        Math.max(round ? REFRESH_MS : REFRESH_MS / 2, 10 * Math.min(performance.now() - began, 1000)),
      ),
    );
  }
}

addEventListener("hashchange", show);
part("who").replaceChildren(themeChoice());
show();
