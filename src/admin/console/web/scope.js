// The pages of the whole broker, a tenant and a namespace.

import { clusterSummary } from "./cluster.js";
import { el, link } from "./dom.js";
import { limits } from "./limits.js";
import { listing } from "./listing.js";
import { traffic } from "./traffic.js";

/** @typedef {import("./dom.js").Part} Part */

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

/** @param {boolean} isSuperUser @returns {Part[]} */
export function brokerPage(isSuperUser) {
  return [
    ...traffic({}, isSuperUser),
    ...(isSuperUser ? [clusterSummary()] : []),
    listing("tenant", "Tenants", {}),
    listing("topic", "Topics", {}),
    ...(isSuperUser ? [limits("brokers")] : []),
  ];
}

/** @param {string} tenant @returns {Part[]} */
export function tenantPage(tenant) {
  const scope = { tenant };
  return [
    heading(tenant),
    ...traffic(scope),
    limits(`tenants/${encodeURIComponent(tenant)}`),
    listing("namespace", "Namespaces", scope),
    listing("topic", "Topics", scope),
  ];
}

/** @param {string} namespace As tenant/namespace. @returns {Part[]} */
export function namespacePage(namespace) {
  const [tenant = "", local = ""] = namespace.split("/");
  const scope = { namespace };
  return [
    heading(tenant, local),
    ...traffic(scope),
    limits(`namespaces/${[tenant, local].map(encodeURIComponent).join("/")}`),
    listing("topic", "Topics", scope),
  ];
}
