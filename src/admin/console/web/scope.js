// The pages of the whole broker, a tenant and a namespace.

import { pathOf } from "./api.js";
import { clusterSummary } from "./cluster.js";
import { toolbar } from "./dialog.js";
import { el, link } from "./dom.js";
import { createTopic } from "./edit-topic.js";
import { limits } from "./limits.js";
import { listing } from "./listing.js";
import { editPolicies } from "./policies.js";
import { traffic } from "./traffic.js";

/** @typedef {import("./dom.js").Part} Part */

const RANKED = "Subscriptions and groups";

/** The way down to a page. @param {string} tenant @param {string} [namespace] @param {import("./dom.js").Child[]} more @returns {Part} */
export function heading(tenant, namespace, ...more) {
  const steps = [
    link("All"),
    link(tenant, "tenant", tenant),
    namespace && link(namespace, "namespace", `${tenant}/${namespace}`),
    ...more,
  ];
  return {
    node: el("h1", {}, ...steps.filter(Boolean).flatMap((step, place) => [place > 0 && " / ", step])),
  };
}

/** @param {Record<string, string>} scope @param {string} namespace The suggestion for a new topic. */
function topics(scope, namespace) {
  const tools = toolbar(async () => {}, { "Create a topic…": (host) => createTopic(host, namespace) });
  return listing("topic", "Topics", scope, tools);
}

/** @param {boolean} isSuperUser @returns {Part[]} */
export function brokerPage(isSuperUser) {
  return [
    { node: el("h1", {}, "Overview") },
    ...traffic({}, isSuperUser).parts,
    ...(isSuperUser ? [clusterSummary()] : []),
    listing("tenant", "Tenants", {}),
    topics({}, isSuperUser ? "public/default" : ""),
    ...(isSuperUser ? [limits("brokers")] : []),
  ];
}

/** @returns {Part[]} */
export function subscriptionsPage() {
  return [{ node: el("h1", {}, link("All"), " / Subscriptions") }, listing("subscription", RANKED, {})];
}

/** @param {string} tenant @returns {Part[]} */
export function tenantPage(tenant) {
  const scope = { tenant };
  return [
    heading(tenant),
    ...traffic(scope).parts,
    limits(pathOf("tenants", tenant)),
    listing("namespace", "Namespaces", scope),
    topics(scope, `${tenant}/`),
    listing("subscription", RANKED, scope),
  ];
}

/** @param {string} namespace As tenant/namespace. @returns {Part[]} */
export function namespacePage(namespace) {
  const [tenant = "", local = ""] = namespace.split("/");
  const [scope, path] = [{ namespace }, pathOf("namespaces", tenant, local)];
  const inForce = limits(path);
  const tools = toolbar(inForce.refresh, {
    "Edit policies…": (host) => editPolicies(host, "namespace", namespace, path),
  });
  return [
    heading(tenant, local),
    { node: tools },
    ...traffic(scope).parts,
    inForce,
    topics(scope, namespace),
    listing("subscription", RANKED, scope),
  ];
}
