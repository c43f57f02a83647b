//! What cni-drain's plugin and agent share.
//!
//! [`verdict`] decides which flows hold DEL, and is pure. The other modules read the kernel and the
//! run dir.

pub mod attachment;
pub mod client;
pub mod diag;
pub mod forge;
pub mod netlink;
pub mod netns;
pub mod protocol;
pub mod relay;
pub mod store;
pub mod verdict;

/// The plugin's `type` in a conflist, and the name of its binary.
pub const PLUGIN_NAME: &str = "cni-drain";

/// The CNI spec versions that the plugin speaks, oldest first.
pub const SPEC_VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// The largest CNI config that the plugin and the installer read.
pub const MAX_CONFIG_BYTES: usize = 4 << 20;

/// The proptest configuration of every property test: the same cases on each run.
///
/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` turn the same tests into a fuzzer.
#[doc(hidden)]
#[macro_export]
macro_rules! seeded {
    () => {{
        use proptest::test_runner::{Config, RngSeed};
        let mut config = Config { failure_persistence: None, ..Config::default() };
        if config.rng_seed == RngSeed::Random {
            config.rng_seed = RngSeed::Fixed(9754);
        }
        config
    }};
}
