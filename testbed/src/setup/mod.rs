//! Fetches and builds what the tests need, without root.

pub mod cache;
pub mod command;
mod compile;
pub mod conda;
pub mod debian;
mod gguf;
pub mod hazards;
pub mod llama;
pub mod pocl;
pub mod python;
pub mod release;
pub mod rocm;
pub mod tools;

/// Prepares all that any test asks for, so that tests which run as root find it ready.
pub fn everything(release: release::Release) -> anyhow::Result<()> {
    // Some tests are about a flaw of the default release, whichever one is selected.
    for release in [release::Release::default(), release] {
        release.toolchain()?.build_all()?;
    }
    pocl::toolchain()?.build_all()?;
    hazards::build_all()?;
    python::fetch_all()?;
    tools::libcuda()?;
    tools::monitoring()?;
    tools::node_modules()?;
    Ok(())
}
