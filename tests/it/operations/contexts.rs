//! Named contexts: which broker a command reaches, with which login, and what stays secret.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::json;

use super::*;
use crate::harness::*;

/// A user whose contexts are in a home directory of their own.
struct User(tempfile::TempDir);

impl User {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self) -> PathBuf {
        self.0.path().join(".config/geminga/contexts.toml")
    }

    fn command(&self, words: &str) -> Command {
        let mut command = geminga();
        command.args(words.split(' ')).env("HOME", self.0.path()).env_remove("XDG_CONFIG_HOME");
        command.current_dir(self.0.path());
        command
    }

    fn run(&self, words: &str) -> Output {
        self.command(words).output().unwrap()
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        printed(self.run(words))
    }
}

#[test]
fn a_context_holds_the_address_and_the_login() {
    let (secured, open, user) = (start_with_tokens(), Broker::start(1), User::new());
    let token = secured.token.clone().unwrap();
    user.ok(&format!("contexts create prod --url {} --token token:{token} --use", secured.url()));
    user.ok(&format!("context add dev --admin-url {}:{}", open.host, open.http_port));
    user.ok("produce t in-prod");
    user.ok("produce t in-dev --context dev");
    assert_eq!(
        (secured.read_all("t"), open.read_all("t")),
        (b"in-prod\n".into(), b"in-dev\n".into())
    );
    assert_eq!(user.ok("tenants list"), "public\n");

    let read = "consume t --until end";
    assert_eq!(
        printed(user.command(read).env("GEMINGA_CONTEXT", "dev").output().unwrap()),
        "in-dev\n"
    );
    user.ok("contexts use dev");
    assert_eq!(user.ok(read), "in-dev\n");
    // The flag takes precedence over the address and the login in the environment.
    for words in [format!("{read} --context prod"), "topics peek t --context prod".into()] {
        let variables = [("GEMINGA_URL", open.url()), ("GEMINGA_TOKEN", "stale".into())];
        assert_eq!(printed(user.command(&words).envs(variables).output().unwrap()), "in-prod\n");
    }
    let guest = token_for(&secured, "guest");
    assert_fails(user.run(&format!("topics create u --context prod --token {guest}")), 1, "guest");

    // Here --url and --token are those of the other cluster, and the context is still the login.
    user.ok(&format!("clusters create east --url {} --token theirs --context prod", open.url()));
    assert!(secured.ok("clusters list").contains("east"));

    let listed = user.ok("contexts list");
    assert_eq!(
        (cells(&listed)[1][..2].to_vec(), cells(&listed)[2][3]),
        (vec!["*", "dev"], "token")
    );
    user.ok("contexts delete dev");
    assert_fails(user.run("contexts describe"), 1, "no current context");
    assert_fails(user.run("topics list --context dev"), 2, "choose one of prod");
}

#[test]
fn the_current_contexts_login_is_not_sent_to_an_address_that_is_given() {
    let (broker, user) = (start_with_tokens(), User::new());
    user.ok(&format!(
        "contexts create a --url {} --token {} --use",
        broker.url(),
        broker.token.as_ref().unwrap()
    ));
    user.ok("topics list");
    assert_fails(user.run(&format!("produce t x --url {}", broker.url())), 1, "credentials");
    let mut command = user.command("produce t x");
    assert_fails(command.env("GEMINGA_URL", broker.url()).output().unwrap(), 1, "credentials");
    assert_fails(command.env("GEMINGA_CONTEXT", "a").output().unwrap(), 2, "unset one of them");
}

#[test]
fn a_context_logs_in_by_a_password_or_a_token_file_from_any_directory() {
    let (broker, user) = (start_with_tokens(), User::new());
    broker.pipe("users create admin --password-file -", b"correct horse\n");
    fs::write(user.0.path().join("token"), broker.token.as_ref().unwrap()).unwrap();
    fs::write(user.0.path().join("password"), "correct horse\r\n").unwrap();
    let elsewhere = || user.command("tenants list").current_dir("/").output().unwrap();

    user.ok(&format!("contexts create a --url {} --token file:token --use", broker.url()));
    assert_eq!(printed(elsewhere()), "public\n");
    user.ok("contexts update a --user admin");
    assert_fails(elsewhere(), 2, "GEMINGA_PASSWORD");
    printed(
        user.command("tenants list").env("GEMINGA_PASSWORD", "correct horse").output().unwrap(),
    );
    user.ok("contexts update a --password-file password");
    assert_eq!(printed(elsewhere()), "public\n");
    user.ok("contexts update a --user=");
    assert_fails(elsewhere(), 1, "credentials");
    assert!(!fs::read_to_string(user.file()).unwrap().contains("horse"));
}

#[test]
fn the_file_is_private_and_no_command_prints_its_secrets() {
    let user = User::new();
    user.ok("contexts create a --url 127.0.0.1:25001 --token SECRET --use");
    user.ok("contexts create b --admin-url http://me:SECRET@127.0.0.1:25002 --user me --password SECRET");
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&user.file()), mode(user.file().parent().unwrap())), (0o600, 0o700));
    for words in
        ["list", "list --json", "describe", "describe --json", "describe b", "describe b --json"]
    {
        let text = user.ok(&format!("contexts {words}"));
        assert!(text.contains("127.0.0.1") && !text.contains("SECRET"), "{text}");
    }

    fs::set_permissions(user.file(), fs::Permissions::from_mode(0o644)).unwrap();
    assert!(String::from_utf8(user.run("contexts list").stderr).unwrap().contains("chmod 600"));
    user.ok("contexts use --none");
    assert_eq!(mode(&user.file()), 0o600);

    for line in ["token = SECRET", "password = 31337", "token = \"SECRET"] {
        fs::write(user.file(), format!("[contexts.a]\n{line}\n")).unwrap();
        let said = String::from_utf8(user.run("contexts list").stderr).unwrap();
        assert!(
            said.contains("line 2") && !said.contains("SECRET") && !said.contains("31337"),
            "{said}"
        );
    }
}

#[test]
fn a_context_that_no_command_could_use_is_refused() {
    let user = User::new();
    for (flags, cause) in [
        ("--token x", "needs an address"),
        ("--url http://127.0.0.1:25001", "geminga://HOST:PORT"),
        ("--admin-url geminga://127.0.0.1:25001", "http://HOST:PORT"),
        ("--url 127.0.0.1:25001 --password x", "needs --user"),
        ("--url 127.0.0.1:25001 --token file:missing", "cannot read"),
        ("--url 127.0.0.1:25001 --tls-ca ca.pem", "need TLS"),
        ("--url geminga+tls://127.0.0.1:25001 --tls-ca ca.pem", "cannot read"),
    ] {
        assert_fails(user.run(&format!("contexts create a {flags}")), 2, cause);
    }
    assert_eq!(user.ok("contexts list"), "");

    // Nothing in the environment gets into a context.
    let mut create = user.command("contexts create a --url 127.0.0.1:25001");
    printed(create.env("GEMINGA_TOKEN", "other").output().unwrap());
    assert_fails(create.output().unwrap(), 1, "exists already");
    user.ok("contexts create a --url 127.0.0.1:25002 --if-not-exists");
    let shown: Value = serde_json::from_str(&user.ok("contexts describe a --json")).unwrap();
    assert_eq!((&shown["url"], &shown["token"]), (&json!("127.0.0.1:25001"), &Value::Null));
}
