// The form for logging in.

import { setCredentials } from "./api.js";
import { card, el, form, labelled, problem, quiet } from "./dom.js";

/** @param {() => void} proceed Called once credentials are set. @param {unknown} [refusal] Why the last ones failed. */
export function loginForm(proceed, refusal) {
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
    proceed();
  };
  const node = card(
    "Log in",
    form(
      submit,
      quiet(
        "Use a token from geminga tokens create. You will see what its role may see, until this tab is closed.",
      ),
      el("div", { class: "fields" }, labelled("Token or password", secret), labelled("User", user)),
      fault,
      el("button", { class: "main", type: "submit" }, "Log in"),
    ),
  );
  node.classList.add("login");
  return { node, firstField: secret };
}
