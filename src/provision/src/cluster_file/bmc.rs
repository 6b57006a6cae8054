//! Reads `bmc`, which says how the server reaches a machine's management controller.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use glowplug_agent::settings::registries::STORE_THE_LOGIN;
use glowplug_base::fetch::{Url, web_url};
use glowplug_base::mac::Mac;
use glowplug_base::pki::pins;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::names;

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Bmc {
    /// An https URL. Its path, if it has one, is that of the machine's system on the BMC.
    pub address: String,
    /// The name of the stored secret that holds the login.
    pub secret: String,
    pub sha256: Option<String>,
    pub boots_from_media: bool,
    /// A MAC address that the BMC reports for the machine, if it does not report the machine's `mac`.
    pub mac: Option<String>,
}

/// Returns `None` if there is no address. The cluster or a class may set only the other fields.
pub fn read(fields: &mut Fields<'_>) -> Option<Bmc> {
    let field = fields.get("bmc")?;
    if !field.is_map() {
        field.reject("expected {address: HOST, secret: NAME}");
        return None;
    }
    field.fields(|fields| {
        for login in ["username", "password"]
            .into_iter()
            .filter_map(|key| fields.get(key))
        {
            login.reject(STORE_THE_LOGIN);
        }
        let secret = fields.parse("secret", names::secret_name);
        let (sha256, mac) = (
            fields.parse("sha256", pins::digest),
            fields.parse("mac", str::parse::<Mac>),
        );
        let boots_from_media = fields.choice("boot", &["pxe", "media"]) == Some("media");
        let address = fields.parse("address", address)?.into();
        fields.require("secret");
        Some(Bmc {
            address,
            secret: secret?,
            sha256,
            boots_from_media,
            mac: mac.map(|mac| mac.to_string()),
        })
    })
}

pub fn address(written: &str) -> Result<Url> {
    const EXPECTED: &str = "expected the BMC's name or address, or a URL such as https://10.0.9.5/redfish/v1/Systems/1";
    let written = match written.trim() {
        written if written.contains("://") => written.to_owned(),
        written if written.parse::<std::net::Ipv6Addr>().is_ok() => format!("https://[{written}]"),
        written => format!("https://{written}"),
    };
    let mut url = web_url(&written).ok().context(EXPECTED)?;
    ensure!(
        url.scheme() == "https",
        "the login would be sent unencrypted; give the BMC an https URL"
    );
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        STORE_THE_LOGIN
    );
    let path = url.path().trim_end_matches('/').to_owned();
    match path.to_lowercase().as_str() {
        "" | "/redfish" | "/redfish/v1" | "/redfish/v1/systems" => url.set_path("/"),
        lower if lower.starts_with("/redfish/v1/systems/") => url.set_path(&path),
        _ => anyhow::bail!(EXPECTED),
    }
    ensure!(url.query().is_none() && url.fragment().is_none(), EXPECTED);
    Ok(url)
}
