//! On a terminal, a command that would delete messages or remove protection says how much, and asks.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};

use crate::harness::*;

/// The side of a new terminal that a person has, and the side that a program has.
fn open_terminal() -> (File, File) {
    let screen = File::options().read(true).write(true).open("/dev/ptmx").unwrap();
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: the calls touch no memory, and nothing else owns the new descriptor.
    let terminal = unsafe {
        assert_eq!(libc::unlockpt(screen.as_raw_fd()), 0);
        let descriptor = libc::ioctl(screen.as_raw_fd(), libc::TIOCGPTPEER, flags);
        assert!(descriptor >= 0);
        File::from_raw_fd(descriptor)
    };
    (screen, terminal)
}

/// Returns whether the command succeeded, and what the terminal showed.
fn on_terminal(broker: &Broker, words: &str, typed: &str) -> (bool, String) {
    let (mut screen, terminal) = open_terminal();
    let copy = || terminal.try_clone().unwrap();
    let child = broker.command(words).stdin(copy()).stdout(copy()).stderr(copy()).spawn();
    drop(terminal);
    let mut process = Process(child.unwrap());
    screen.write_all(typed.as_bytes()).unwrap();
    let (status, mut shown) = (process.wait(), Vec::new());
    // A terminal that nobody has open ends with an error.
    _ = screen.read_to_end(&mut shown);
    (status.success(), String::from_utf8(shown).unwrap())
}

#[test]
fn a_terminal_shows_the_sizes_of_topics_and_is_asked_before_a_truncate_or_a_skip() {
    let broker = Broker::start(1);
    broker.ok("subscriptions create t s");
    broker.ok("produce t x y");
    assert!(on_terminal(&broker, "topics list", "").1.contains("SIZE"));
    for words in ["topics truncate t", "subscriptions skip t s --all"] {
        let (is_done, shown) = on_terminal(&broker, words, "no\n");
        assert!(!is_done && shown.contains("2 messages"), "{shown}");
    }
    assert_eq!(broker.backlog("t"), 2);
}

fn start() -> Broker {
    let broker = Broker::start(2);
    for words in [
        "clusters create east",
        "tenants create idle",
        "tenants create shop --admin-roles ops --allowed-domains shop.example",
        "namespaces create shop/empty",
        "namespaces create shop/eu --retention-time unlimited",
        "namespaces grant shop/eu --role web --actions produce,consume",
        "topics create shop/eu/t --partitions 2",
        "subscriptions create shop/eu/t s",
        "routers create shop/eu/r --type fanout --unroutable refuse",
        "routers bind shop/eu/r t",
    ] {
        broker.ok(words);
    }
    broker.pipe("produce shop/eu/t --key k", &lines(0..7, 1));
    broker.pipe("produce shop/eu/history", &lines(0..9, 1));
    broker
}

#[test]
fn each_destructive_command_says_how_much_and_changes_nothing_without_a_yes() {
    let broker = start();
    let file = broker.scratch.path().join("setup.toml");
    fs::write(&file, "[namespaces.\"shop/eu\"]\nmax-topics = 10").unwrap();
    let state = || {
        [
            broker.ok("export"),
            broker.ok("subscriptions describe shop/eu/t s"),
            broker.ok("topics list shop/eu"),
        ]
    };
    let (before, apply) = (state(), format!("apply {}", file.display()));
    for (words, said) in [
        (&*apply, "grants.web"),
        (&*apply, "from unlimited to 7 days on 2 topics"),
        ("topics delete shop/eu/t --force", "7 messages"),
        ("topics update shop/eu/history --retention-time 0", "deletes about 9 messages"),
        ("topics update shop/eu/history --retention-size 1", "deletes about 9 messages"),
        ("topics update shop/eu/t --message-ttl 1ms", "7 unacked messages"),
        ("namespaces update shop/eu --retention-time 1ms", "deletes about 9 messages"),
        ("namespaces update shop/eu --retention-time inherit", "deletes about 0 messages"),
        ("tenants update shop --backlog-age 1s --backlog-action evict", "evicted"),
        ("broker update --backlog-quota 1 --backlog-action evict", "7 unacked messages"),
        ("subscriptions delete shop/eu/t s", "7 messages"),
        ("subscriptions seek shop/eu/t s --to latest", "7 messages"),
        ("subscriptions update shop/eu/t s --max-length 2", "5 of them"),
        ("subscriptions update shop/eu/t s --expire-after 1s", "7 messages"),
        ("subscriptions update shop/eu/t s --filter paid", "7 messages"),
        ("namespaces revoke shop/eu --role web", "produce, consume"),
        ("namespaces grant shop/eu --role web --actions produce", "to consume"),
        ("tenants update shop --allowed-domains=", "any domain"),
        ("tenants update shop --admin-roles other", "ops"),
        ("routers unbind shop/eu/r t", "no more copies"),
        ("routers update shop/eu/r --unroutable drop", "dropped"),
        ("routers delete shop/eu/r", "1 binding"),
        ("namespaces delete shop/empty", "policies"),
        ("tenants delete idle", "admins"),
        ("clusters delete east", "token"),
    ] {
        let (has_run, shown) = on_terminal(&broker, words, "no\n");
        assert!(!has_run && shown.contains(said) && shown.contains("Go on?"), "{words}: {shown}");
        let text = broker.ok(&format!("{words} --dry-run"));
        assert!(text.contains(said), "{words}: {text}");
    }
    assert_eq!(state(), before);
}

#[test]
fn letting_retention_delete_what_compaction_has_kept_is_asked_about() {
    let broker = start();
    broker.ok("topics compact shop/eu/t");
    wait_until("the compaction", || broker.stat("shop/eu/t", "msgCompacted") == 1);
    let dry_run = |section: &str| {
        let file = format!("{section}\nkafka.\"cleanup.policy\" = \"delete\"");
        String::from_utf8(broker.pipe("apply - --dry-run", file.as_bytes())).unwrap()
    };
    let said = dry_run("[topics.\"shop/eu/t\"]\npartitions = 2");
    assert!(said.contains("up to 1 message that compaction has kept"), "{said}");
    assert!(!dry_run("[topics.\"shop/eu/history\"]").contains("deletes"));
}

#[test]
fn a_dry_run_that_cannot_be_made_is_refused_and_changes_nothing() {
    let broker = start();
    let before = broker.ok("export");
    for (method, path) in [
        ("DELETE", "persistent/shop/eu/history?dryRun=true"),
        ("POST", "setup?dry_run=true"),
        ("POST", "setup?dryrun"),
        ("POST", "rebalance?dryRun=yes"),
    ] {
        assert_eq!(broker.http(method, path, "[namespaces.\"shop/eu\"]").0, 400, "{path}");
    }
    assert_eq!(broker.ok("export"), before);
}

#[test]
fn a_yes_goes_on_and_neither_a_script_nor_a_harmless_change_is_asked() {
    let broker = start();
    let file = broker.scratch.path().join("setup.toml");
    fs::write(&file, "[topics.\"shop/eu/t\"]\npartitions = 4").unwrap();
    for words in [
        &format!("apply {}", file.display()),
        "namespaces update shop/empty --retention-time 30d --max-topics 5",
        "topics update shop/eu/t --retention-time unlimited",
        "subscriptions update shop/eu/t s --max-length 2 --dead-letter-topic dead",
        "subscriptions seek shop/eu/t s --to earliest",
        "namespaces grant shop/eu --role app --actions produce",
        "subscriptions delete shop/eu/t s --yes",
    ] {
        let (has_run, shown) = on_terminal(&broker, words, "");
        assert!(has_run && !shown.contains("Go on?"), "{words}: {shown}");
    }
    assert!(on_terminal(&broker, "topics delete shop/eu/history", "yes\n").0);
    broker.ok("topics delete shop/eu/t --force");
    assert_eq!(broker.ok("topics list shop/eu"), "persistent://shop/eu/dead\n");
}
