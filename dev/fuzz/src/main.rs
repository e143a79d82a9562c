//! cargo-fuzz's target. The variable `FENCELOCK_PARSER` says which parser it feeds.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    static PARSER: std::sync::LazyLock<&fencelock_fuzz::Parser> = std::sync::LazyLock::new(|| {
        let name = std::env::var("FENCELOCK_PARSER").unwrap_or_default();
        let parser = fencelock_fuzz::PARSERS.iter().find(|it| it.name == name);
        parser.expect("FENCELOCK_PARSER must name a file in dev/fuzz/samples")
    });
    PARSER.check(input);
});

#[cfg(not(fuzzing))]
fn main() {
    eprintln!("Run `cargo xtask fuzz`.");
}
