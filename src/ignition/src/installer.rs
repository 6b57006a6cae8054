//! Recognises Typhoon's install config.

use super::model::Config;

pub const INSTALLER_PATH: &str = "/opt/installer";
pub const INSTALLER_UNIT: &str = "installer.service";

pub fn is_installer(config: &Config) -> bool {
    config.file(INSTALLER_PATH).is_some() && config.unit(INSTALLER_UNIT).is_some()
}
