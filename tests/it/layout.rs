//! The rules for what each module of `src` may use.

use std::fs;
use std::path::{Path, PathBuf};

fn rust_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|ending| ending == "rs")).collect()
}

/// Tests may build their inputs with a later module, such as a protocol's encoder.
fn is_for_tests(path: &Path) -> bool {
    path.iter()
        .any(|part| ["tests", "tests.rs", "examples.rs", "rig.rs"].iter().any(|name| part == *name))
}

#[test]
fn a_module_uses_only_those_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declared = root.lines().map(|line| line.trim_start_matches("pub "));
    let order =
        Vec::from_iter(declared.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    assert_eq!((order[0], order.contains(&"cli")), ("types", true));

    let mut faults = Vec::new();
    for (place, module) in order.iter().enumerate() {
        for path in rust_files(&source.join(module)) {
            let name = path.strip_prefix(&source).unwrap();
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let used = code.split("crate::").skip(1).map(|rest| {
                rest.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                    .next()
                    .unwrap()
            });
            let later = used.filter(|used| !order[..=place].contains(used) && !is_for_tests(name));
            faults.extend(later.map(|used| format!("{} uses crate::{used}", name.display())));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// Each file of the product under `folder`, with its path in `src`, and its code without comments,
/// strings or tests.
fn code_in(folder: &str) -> Vec<(PathBuf, String)> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = lines.flat_map(|line| line.split("//").next().unwrap().split('"').step_by(2));
        (path.strip_prefix(&source).unwrap().to_owned(), Vec::from_iter(code).join("\n"))
    };
    rust_files(&source.join(folder))
        .into_iter()
        .map(read)
        .filter(|(path, _)| !is_for_tests(path))
        .collect()
}

#[test]
fn the_engine_and_the_log_name_no_protocol() {
    let files = [code_in("engine"), code_in("log")].concat();
    assert!(files.len() > 50);
    for (path, code) in files {
        let code = code.to_lowercase();
        assert!(
            !["kafka", "pulsar", "amqp"].iter().any(|name| code.contains(name)),
            "{}",
            path.display()
        );
    }
}

#[test]
fn only_format_knows_the_layouts() {
    let names_one = |code: &str| {
        ["Native", "Pulsar", "Kafka", "Amqp"]
            .iter()
            .any(|name| code.contains(&format!("Layout::{name}")))
    };
    let mut files = code_in("");
    // A protocol labels the batches that it receives, and the fuzzer and the simulation their inputs.
    files.retain(|(path, code)| {
        names_one(code)
            && !["format", "fuzzing", "simulation"].iter().any(|own| path.starts_with(own))
    });
    assert_eq!(
        Vec::from_iter(files.iter().map(|(path, _)| path.to_str().unwrap())),
        ["protocol/kafka/produce.rs"]
    );
}
