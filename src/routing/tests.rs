use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use super::*;
use crate::format::batch::{MessageView, put_property};

/// Routes one message. Each rule is bound to a topic named after the rule's index, modulo four.
fn route(
    kind: Kind,
    rules: &[Rule],
    key: &str,
    pairs: &[(String, String)],
) -> Result<BTreeSet<usize>, Refusal> {
    let to = |place: usize| Destination {
        topic: (place % 4).to_string().parse().unwrap(),
        author: Default::default(),
    };
    let bindings: Vec<_> = rules
        .iter()
        .enumerate()
        .map(|(place, rule)| Binding { rule: rule.clone(), to: to(place) })
        .collect();
    let table = Table::new(kind, &Unroutable::Drop, Default::default(), bindings);
    let (mut properties, mut found) = (Vec::new(), Matches::default());
    pairs.iter().for_each(|(name, value)| put_property(&mut properties, name, value));
    table.find(
        &MessageView { key: Some(key.as_bytes()), properties: &properties, ..Default::default() },
        &mut found,
    )?;
    let topics: BTreeSet<_> = found
        .targets
        .iter()
        .map(|at| table.destination(*at).topic.local().parse().unwrap())
        .collect();
    assert_eq!(topics.len(), found.targets.len(), "a topic would get two copies");
    Ok(topics)
}

fn keyed(keys: &[String]) -> Vec<Rule> {
    keys.iter().map(|key| Rule { key: Some(key.clone()), ..Rule::default() }).collect()
}

fn expected<T>(rules: &[T], fits: impl Fn(&T) -> bool) -> BTreeSet<usize> {
    (0..rules.len()).filter(|place| fits(&rules[*place])).map(|place| place % 4).collect()
}

fn naive(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        ([], _) => key.is_empty(),
        (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| naive(rest, &key[skipped..])),
        ([wanted, rest @ ..], [word, more @ ..]) => {
            (*wanted == "*" || wanted == word) && naive(rest, more)
        }
        _ => false,
    }
}

fn split(text: &str) -> Vec<&str> {
    if text.is_empty() { Vec::new() } else { text.split('.').collect() }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn topic_patterns_agree_with_a_naive_model(patterns in vec(r"[ab*#]?(\.[ab*#]?){0,4}", 0..7), key in r"[abc*]?(\.[abc]?){0,5}") {
        let fits = |pattern: &String| naive(&split(pattern), &split(&key));
        prop_assert_eq!(route(Kind::Topic, &keyed(&patterns), &key, &[])?, expected(&patterns, fits));
        prop_assert_eq!(route(Kind::Direct, &keyed(&patterns), &key, &[])?, expected(&patterns, |one| *one == key));
    }

    #[test]
    fn headers_agree_with_a_naive_model(rules in vec((btree_map("[abc]", "[12]", 1..3), any::<bool>()), 0..7), pairs in vec(("[abcd]", "[12]"), 0..5)) {
        let rules: Vec<_> = rules.into_iter().map(|(headers, match_any)| Rule { headers, match_any, ..Rule::default() }).collect();
        let given: BTreeMap<_, _> = pairs.iter().cloned().collect();
        let fits = |rule: &Rule| {
            let mut hits = rule.headers.iter().map(|(name, value)| given.get(name) == Some(value));
            if rule.match_any { hits.any(|hit| hit) } else { hits.all(|hit| hit) }
        };
        prop_assert_eq!(route(Kind::Headers, &rules, "", &pairs)?, expected(&rules, fits));
    }
}

#[test]
fn a_match_takes_bounded_work() {
    let key = ["a"; 120].join(".");
    assert_eq!(
        route(Kind::Topic, &keyed(&["#.a.".repeat(60) + "b"]), &key, &[]),
        Ok(BTreeSet::new())
    );
    let overlapping = |bits: u32| {
        (0..13).map(|bit| ["a.#.", "*.#."][(bits >> bit & 1) as usize]).collect::<String>() + "b"
    };
    let refusal =
        route(Kind::Topic, &keyed(&Vec::from_iter((0..1 << 13).map(overlapping))), &key, &[])
            .unwrap_err();
    assert!(refusal.message.contains("steps"), "{refusal}");
    assert!(route(Kind::Topic, &keyed(&["#".into()]), &"a".repeat(256), &[]).is_err());
}

#[test]
fn a_table_that_is_changed_step_by_step_routes_like_one_that_is_built_at_once() {
    let destination = |number: usize| Destination {
        topic: format!("t{number}").parse().unwrap(),
        author: Default::default(),
    };
    let unroutable = Unroutable::Alternate(destination(0));
    let build = |bindings: &BTreeSet<Arc<Binding>>| {
        Table::new(Kind::Topic, &unroutable, Default::default(), bindings.iter().cloned())
    };
    let routes = |table: &Table, key: &str| {
        let mut found = Matches::default();
        let message = MessageView { key: Some(key.as_bytes()), ..Default::default() };
        table.find(&message, &mut found).unwrap();
        let targets = found.targets.into_iter().chain(table.alternate());
        BTreeSet::from_iter(
            targets.map(|at| (table.destination(at).clone(), table.fingerprint(at, 1))),
        )
    };
    let (mut random, mut bound) = (fastrand::Rng::with_seed(1), BTreeSet::new());
    let mut table = build(&bound);
    for step in 0..6000 {
        let key = format!("{}.{}", random.usize(..40), ["*", "a", "b", "#"][random.usize(..4)]);
        let rule = Rule { key: Some(key), ..Rule::default() };
        let binding = Arc::new(Binding { rule, to: destination(random.usize(..20)) });
        // The table first grows to several layers, and then shrinks to nothing.
        let removed = if step < 3000 { bound.take(&binding) } else { bound.pop_last() };
        table = match removed {
            Some(removed) => table.changed(&[removed], Vec::new()),
            None => {
                bound.insert(binding.clone());
                table.changed(&[], vec![binding])
            }
        };
        if step % 100 == 0 {
            let whole = build(&bound);
            for key in (0..40).map(|number| format!("{number}.a")) {
                assert_eq!(routes(&table, &key), routes(&whole, &key), "step {step}");
            }
            for topic in (0..20).map(|number| destination(number).topic) {
                assert_eq!(table.copies_to(&topic), whole.copies_to(&topic), "step {step}");
            }
        }
    }
}
