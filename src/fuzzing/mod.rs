//! Fuzz targets: plain functions that take any bytes, and panic only at a fault of ours.
//! `tests/fuzz/run` gives them to libFuzzer, and `cargo test` runs each on a fixed set of inputs.

mod amqp;
mod certificates;
mod entries;
mod filters;
mod frames;
mod kafka;
mod logins;
mod schemas;
mod segments;

#[cfg(test)]
pub use certificates::tagged;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Inputs that reach far into the code, made with our own encoders.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "amqp", run: amqp::amqp, seeds: amqp::seeds },
    Target { name: "certificates", run: certificates::certificates, seeds: certificates::seeds },
    Target { name: "entries", run: entries::entries, seeds: entries::seeds },
    Target { name: "filters", run: filters::filters, seeds: filters::seeds },
    Target { name: "frames", run: frames::frames, seeds: frames::seeds },
    Target { name: "kafka", run: kafka::kafka, seeds: kafka::seeds },
    Target { name: "logins", run: logins::logins, seeds: logins::seeds },
    Target { name: "schemas", run: schemas::schemas, seeds: schemas::seeds },
    Target { name: "segments", run: segments::segments, seeds: segments::seeds },
];

/// Stands between the pieces of an input. Unlike a length, it stays true when a piece grows.
const SEPARATOR: &[u8] = b"\n~~\n";

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

fn pieces(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(data);
    std::iter::from_fn(move || {
        let bytes = rest.take()?;
        let Some(at) = find(bytes, SEPARATOR) else { return Some(bytes) };
        rest = Some(&bytes[at + SEPARATOR.len()..]);
        Some(&bytes[..at])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of each target's seeds.
    const MUTATIONS: usize = 3000;

    fn mutate(seeds: &[Vec<u8>], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut input = seeds[random.usize(..seeds.len())].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=input.len());
            let end = input.len().min(at + random.usize(1..9));
            match random.u8(..6) {
                0 => input[at..end].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]),
                1 => drop(input.drain(at..end)),
                2 => {
                    let other = &seeds[random.usize(..seeds.len())];
                    let taken = other.iter().skip(random.usize(..=other.len()));
                    input.splice(at..at, taken.take(random.usize(..64)).copied());
                }
                _ => {
                    input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.u8(..8))
                }
            }
        }
        input
    }

    /// The inputs in `findings/`, each in a file named for its target and for what it once broke.
    fn findings() -> Vec<(String, Vec<u8>)> {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/src/fuzzing/findings");
        let paths = std::fs::read_dir(directory).unwrap().map(|file| file.unwrap().path());
        let name = |path: &std::path::Path| path.file_name().unwrap().to_string_lossy().into();
        paths.map(|path| (name(&path), std::fs::read(path).unwrap())).collect()
    }

    fn assert_survives(target: &Target, input: &[u8]) {
        let outcome = std::panic::catch_unwind(|| (target.run)(input));
        assert!(outcome.is_ok(), "{} fails on b\"{}\"", target.name, input.escape_ascii());
    }

    #[test]
    fn every_target_survives_its_seeds_and_mutations_of_them() {
        for target in TARGETS {
            let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
            seeds.iter().for_each(|seed| assert_survives(target, seed));
            (0..MUTATIONS).for_each(|_| assert_survives(target, &mutate(&seeds, &mut random)));
        }
    }

    #[test]
    fn inputs_that_once_broke_a_target_no_longer_do() {
        let findings = findings();
        assert!(!findings.is_empty());
        for (name, input) in findings {
            let target = TARGETS.iter().find(|target| name.starts_with(target.name));
            assert_survives(target.unwrap_or_else(|| panic!("{name} names no target")), &input);
        }
    }
}
