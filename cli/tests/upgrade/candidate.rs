//! A candidate in an election, which the command cannot be. xtask builds this file against the
//! released library too.
//!
//! Its arguments are a store URL and a name. It prints its term, and resigns when its input ends.

pub(crate) fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (url, name) = arguments
        .next()
        .zip(arguments.next())
        .ok_or("give a URL and a name")?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let locks = fencelock::connect(url).await?;
        let leadership = locks.election(name).campaign("candidate").await?;
        println!("{}", leadership.token());
        tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
        leadership.unlock().await?;
        locks.close().await;
        Ok(())
    })
}
