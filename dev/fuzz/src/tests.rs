//! Seeded changes to each parser's samples.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::{PARSERS, Parser};

const CHANGED_INPUTS: usize = 1500;
const LONG_INPUTS: usize = 12;
/// Just under the limit for a URL.
const LONG: usize = 60_000;

/// Separated by `|`.
const PIECES: &str = "|\n|\r\n| |\0|\"|'|\\|%|%ff|%00|${|@|:|/|?|&|=|#|,|;|~|.|-|{|}|[|]|é|\u{feff}|\u{1b}[2J\
    |0|-1|4294967295|4294967296|9223372036854775807|18446744073709551615|1e400";

fn samples(parser: &Parser) -> Vec<Vec<u8>> {
    let path = format!("{}/samples/{}.txt", env!("CARGO_MANIFEST_DIR"), parser.name);
    let text = std::fs::read_to_string(path).unwrap();
    let unescape = |line: &str| line.replace("\\n", "\n").replace("\\r", "\r").into_bytes();
    text.lines().map(unescape).collect()
}

fn some_range(input: &[u8], rng: &mut Rng) -> std::ops::Range<usize> {
    let start = rng.usize(..=input.len());
    let longest = [0, 1, 8, 40][rng.usize(..4)];
    start..input.len().min(start + rng.usize(..=longest))
}

fn changed(samples: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let pieces = Vec::from_iter(PIECES.split('|'));
    let mut input = rng.choice(samples).unwrap().clone();
    for _ in 0..rng.usize(1..4) {
        let other = rng.choice(samples).unwrap();
        let piece = match rng.u8(..4) {
            0 => &[rng.u8(..)],
            1 => &other[some_range(other, rng)],
            _ => rng.choice(&pieces).unwrap().as_bytes(),
        };
        input.splice(some_range(&input, rng), piece.iter().copied());
    }
    input
}

/// A sample with one part repeated.
fn long(samples: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut input = rng.choice(samples).unwrap().clone();
    let part = some_range(&input, rng);
    let repeats = input[part.clone()].repeat(LONG / part.len().max(1));
    input.splice(part, repeats);
    input
}

#[test]
fn no_input_makes_a_parser_panic_show_a_secret_or_allocate_out_of_proportion() {
    let mut failures = Vec::new();
    for parser in PARSERS {
        let samples = samples(parser);
        let mut rng = Rng::with_seed(1);
        let mut inputs = samples.clone();
        inputs.extend((0..CHANGED_INPUTS).map(|_| changed(&samples, &mut rng)));
        inputs.extend((0..LONG_INPUTS).map(|_| long(&samples, &mut rng)));
        let failing = inputs
            .iter()
            .filter(|input| catch_unwind(|| parser.check(input)).is_err());
        for input in failing.take(3) {
            let shown = input.escape_ascii().to_string();
            failures.push(format!("{}: {shown:.300}", parser.name));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
#[should_panic(expected = "bytes for an input of")]
fn parser_that_allocates_by_the_square_is_caught() {
    let quadratic = |input: &[u8]| (0..input.len()).for_each(|at| drop(input[at..].to_vec()));
    Parser::new("quadratic", quadratic).check(&[0; LONG]);
}
