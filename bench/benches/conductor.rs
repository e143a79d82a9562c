//! The program behind `cargo xtask bench`.

fn main() -> anyhow::Result<()> {
    fencelock_bench::main()
}
