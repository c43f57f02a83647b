//! One file for each CNI verb that has work to do.

mod add;
mod del;
mod gc;

pub use add::add;
pub use del::del;
use drain_core::SPEC_VERSIONS;
pub use gc::gc;
use serde_json::json;

use crate::call::{self, CniError, Config};

pub fn version() -> Result<(), CniError> {
    let asked = Config::read().unwrap_or_default().cni_version();
    call::answer(json!({"cniVersion": asked, "supportedVersions": SPEC_VERSIONS}))
}
