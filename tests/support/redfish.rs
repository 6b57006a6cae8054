//! A BMC with one vendor's quirks, as the vendors' clients describe them. It refuses what that vendor's
//! BMC refuses, and records what each start of its machine would boot.

use std::sync::{Arc, Mutex, MutexGuard};

use base64::prelude::*;
use serde_json::{Value, json};

use super::http::{Request, Response, Server};

pub const LOGIN: &str = "root:hush-calvin";
const SYSTEM: &str = "/redfish/v1/Systems/1";
const MANAGER: &str = "/redfish/v1/Managers/1";
const RESET: &str = "/redfish/v1/Systems/1/Actions/ComputerSystem.Reset";
const TARGET: &str = "BootSourceOverrideTarget";
const ENABLED: &str = "BootSourceOverrideEnabled";
const MODE: &str = "BootSourceOverrideMode";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Dell,
    Hpe,
    Lenovo,
    Supermicro,
    Ami,
}

use Vendor::*;

pub const VENDORS: [Vendor; 5] = [Dell, Hpe, Lenovo, Supermicro, Ami];

pub struct State {
    vendor: Vendor,
    pub macs: Vec<String>,
    pub is_on: bool,
    /// How many more reads show the power on its way to `is_on`.
    changing_reads: u8,
    /// Whether the BMC is about to refuse one request for being busy.
    is_busy: bool,
    boot: Value,
    has_dell_cd: bool,
    pub image: Option<String>,
    /// For each start: `disk`, `pxe`, or the CD's URL.
    pub boots: Vec<String>,
    pub resets: Vec<String>,
}

pub struct Bmc {
    pub server: Server,
    pub sha256: String,
    state: Arc<Mutex<State>>,
}

impl Bmc {
    pub fn start(vendor: Vendor, mac: &str) -> Self {
        let state = Arc::new(Mutex::new(State {
            vendor,
            macs: vec!["02:00:00:00:00:99".to_owned(), mac.to_uppercase()],
            is_on: false,
            changing_reads: 0,
            is_busy: vendor == Hpe,
            boot: json!({ TARGET: "None", ENABLED: "Disabled", MODE: "UEFI" }),
            has_dell_cd: false,
            image: Some("http://192.0.2.99/old.iso".to_owned()),
            boots: Vec::new(),
            resets: Vec::new(),
        }));
        let shared = state.clone();
        let (server, sha256) = serve(move |request| shared.lock().unwrap().answer(request));
        Self {
            server,
            sha256,
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn login_count(&self) -> usize {
        let requests = self.server.requests();
        requests
            .iter()
            .filter(|request| request.header("authorization").is_some())
            .count()
    }
}

/// Starts an HTTPS server, and returns it with its certificate's digest.
pub fn serve(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> (Server, String) {
    let key = rcgen::generate_simple_self_signed(["bmc".to_owned()]).unwrap();
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.cert.der());
    (Server::start_tls(&key, handler), super::client::hex(digest))
}

fn link(path: &str) -> Value {
    json!({ "@odata.id": path })
}

fn members(paths: impl IntoIterator<Item = String>) -> Value {
    json!({ "Members": Vec::from_iter(paths.into_iter().map(|path| link(&path))) })
}

fn error(status: u16, message: &str) -> Response {
    let body = json!({ "error": { "@Message.ExtendedInfo": [{ "MessageId": message }] } });
    Response::new(status, body.to_string())
}

impl State {
    fn media(&self) -> String {
        format!(
            "{}/VirtualMedia",
            if matches!(self.vendor, Dell | Lenovo) {
                SYSTEM
            } else {
                MANAGER
            }
        )
    }

    /// Where the boot override must be written.
    fn boot_path(&self) -> String {
        match self.vendor {
            Lenovo => format!("{SYSTEM}/Pending"),
            Ami => format!("{SYSTEM}/SD"),
            _ => SYSTEM.to_owned(),
        }
    }

    fn answer(&mut self, request: &Request) -> Response {
        let path = request.path.trim_end_matches('/');
        let login = format!("Basic {}", BASE64_STANDARD.encode(LOGIN));
        if self.vendor == Hpe && request.header("accept-encoding").is_some() {
            return error(406, "NotAcceptable");
        } else if path != "/redfish/v1" && request.header("authorization") != Some(&login) {
            return error(401, "NoValidSession");
        } else if request.method == "GET" {
            let etag = matches!(self.vendor, Hpe | Lenovo | Ami).then_some("ETag: W/\"7\"");
            let found = |body: Value| Response::new(200, body.to_string());
            let response = self
                .resource(path)
                .map_or(error(404, "ResourceMissing"), found);
            return etag.into_iter().fold(response, Response::header);
        }
        let wanted_etag = match self.vendor {
            Hpe => Some("W/\"7\""),
            Lenovo => Some("\"7\""),
            Ami => Some("*"),
            Dell | Supermicro => None,
        };
        if request.method == "PATCH" && request.header("if-match") != wanted_etag {
            return error(412, "PreconditionFailed");
        }
        match self.change(path, &serde_json::from_slice(&request.body).unwrap()) {
            Ok(()) if self.vendor == Supermicro => {
                Response::new(202, "").header("Location: https://bmc/redfish/v1/Tasks/1")
            }
            Ok(()) => Response::new(204, ""),
            Err((status, message)) => error(status, message),
        }
    }

    fn system(&mut self) -> Value {
        let name = ["Dell Inc.", "HPE", "Lenovo", "Supermicro", "NVIDIA"][self.vendor as usize];
        let power = format!(
            "{}{}",
            if self.changing_reads > 0 {
                "Powering"
            } else {
                ""
            },
            if self.is_on { "On" } else { "Off" }
        );
        self.changing_reads = self.changing_reads.saturating_sub(1);
        let mut system = json!({
            "Manufacturer": name, "SerialNumber": "S1", "PowerState": power, "Boot": self.boot,
            "EthernetInterfaces": link(&format!("{SYSTEM}/Ports")),
            "Links": { "ManagedBy": [link(MANAGER)] },
            "Actions": { "#ComputerSystem.Reset": { "target": RESET } },
        });
        if self.media().starts_with(SYSTEM) {
            system["VirtualMedia"] = link(&self.media());
        }
        if self.boot_path() != SYSTEM {
            system["@Redfish.Settings"] = json!({ "SettingsObject": link(&self.boot_path()) });
        }
        if self.vendor == Supermicro {
            system["Boot"][format!("{TARGET}@Redfish.AllowableValues")] =
                json!(["Pxe", "Cd", "UsbCd"]);
            system["Actions"]["#ComputerSystem.Reset"]["@Redfish.ActionInfo"] =
                "/redfish/v1/ResetInfo".into();
        }
        system
    }

    fn resource(&mut self, path: &str) -> Option<Value> {
        let (media, ports) = (self.media(), format!("{SYSTEM}/Ports"));
        Some(match path {
            "/redfish/v1" => {
                json!({ "Systems": link("/redfish/v1/Systems"), "Vendor": (self.vendor == Ami).then_some("AMI") })
            }
            "/redfish/v1/Systems" => {
                let board = (self.vendor == Ami).then(|| "/redfish/v1/Systems/GPUs".to_owned());
                members(board.into_iter().chain([SYSTEM.to_owned()]))
            }
            "/redfish/v1/Systems/GPUs" => json!({ "PowerState": "On", "Boot": {} }),
            "/redfish/v1/ResetInfo" => {
                json!({ "Parameters": [{ "Name": "ResetType", "AllowableValues": ["On", "ForceOff"] }] })
            }
            "/redfish/v1/Tasks/1" => json!({ "TaskState": "Completed" }),
            SYSTEM => self.system(),
            MANAGER => json!({ "VirtualMedia": media.starts_with(MANAGER).then(|| link(&media)) }),
            _ if path == self.boot_path() => json!({ "Boot": self.boot }),
            _ if path == format!("{MANAGER}/Attributes") && self.vendor == Dell => json!({}),
            _ if path == ports => {
                let numbers = (0..self.macs.len()).map(|number| number.to_string());
                members(
                    numbers
                        .chain(["ToManager".to_owned()])
                        .map(|id| format!("{ports}/{id}")),
                )
            }
            _ if path == format!("{ports}/ToManager") => {
                json!({ "MACAddress": "02:00:00:00:00:77" })
            }
            _ if let Some(number) = path.strip_prefix(&format!("{ports}/")) => {
                let link = if number == "0" { "LinkDown" } else { "LinkUp" };
                json!({ "MACAddress": self.macs[number.parse::<usize>().unwrap()], "LinkStatus": link })
            }
            _ if path == media => members(["floppy", "1"].map(|id| format!("{media}/{id}"))),
            _ if path == format!("{media}/floppy") => json!({ "MediaTypes": ["Floppy"] }),
            _ if path == format!("{media}/1") => {
                let actions = json!({
                    "#VirtualMedia.InsertMedia": { "target": format!("{media}/1/Insert") },
                    "#VirtualMedia.EjectMedia": { "target": format!("{media}/1/Eject") },
                });
                json!({
                    "Id": "1", "MediaTypes": ["CD", "DVD"], "Image": self.image, "Inserted": self.image.is_some(),
                    "Actions": (self.vendor != Lenovo).then_some(actions),
                })
            }
            _ => return None,
        })
    }

    fn change(&mut self, path: &str, body: &Value) -> Result<(), (u16, &'static str)> {
        let (slot, keys) = (
            format!("{}/1", self.media()),
            body.as_object().unwrap().len(),
        );
        let refuse_if = |is_refused: bool, status, message| {
            if is_refused {
                Err((status, message))
            } else {
                Ok(())
            }
        };
        let image = body["Image"].as_str().map(str::to_owned);
        refuse_if(
            image
                .as_ref()
                .is_some_and(|url| !url.ends_with(".iso") || url.contains(['?', '='])),
            400,
            "BadImage",
        )?;
        refuse_if(image.is_some() && self.image.is_some(), 400, "MediaInUse")?;
        match path {
            RESET => return self.reset(body["ResetType"].as_str().unwrap()),
            _ if path == self.boot_path() => {
                refuse_if(
                    std::mem::take(&mut self.is_busy),
                    400,
                    "UnableToModifyDuringSystemPOST",
                )?;
                let boot = &body["Boot"];
                refuse_if(
                    self.vendor == Ami && boot[MODE].is_null(),
                    400,
                    "PropertyMissing",
                )?;
                refuse_if(
                    matches!(self.vendor, Hpe | Dell) && boot[MODE].is_string(),
                    400,
                    "PropertyNotWritable",
                )?;
                if self.vendor == Supermicro {
                    self.boot[MODE] = "Legacy".into();
                }
                self.boot
                    .as_object_mut()
                    .unwrap()
                    .extend(boot.as_object().unwrap().clone());
            }
            _ if path == format!("{MANAGER}/Attributes") => {
                self.has_dell_cd = body["Attributes"]["ServerBoot.1.FirstBootDevice"] == "VCD-DVD";
            }
            _ if path == slot && self.vendor == Lenovo => self.image = image,
            _ if path == format!("{slot}/Eject") => {
                (self.image, self.is_busy) = (None, self.is_busy || self.vendor == Dell)
            }
            _ if path == format!("{slot}/Insert") => {
                refuse_if(
                    self.vendor == Dell && std::mem::take(&mut self.is_busy),
                    500,
                    "InternalError",
                )?;
                refuse_if(
                    self.vendor == Supermicro && keys > 1,
                    400,
                    "PropertyUnknown",
                )?;
                refuse_if(
                    self.vendor == Ami && body["TransferProtocolType"].is_null(),
                    400,
                    "TransferProtocolType is missing",
                )?;
                self.image = image;
            }
            _ => return Err((405, "OperationNotAllowed")),
        }
        Ok(())
    }

    fn reset(&mut self, reset_type: &str) -> Result<(), (u16, &'static str)> {
        let turns_on = reset_type == "On";
        if turns_on == self.is_on
            || (turns_on && self.vendor == Dell && std::mem::take(&mut self.is_busy))
        {
            return Err((409, "ActionParameterValueConflict"));
        } else if !["On", "ForceOff"].contains(&reset_type)
            && (reset_type != "GracefulShutdown" || self.vendor == Supermicro)
        {
            return Err((400, "ActionParameterNotSupported"));
        }
        self.resets.push(reset_type.to_owned());
        (self.is_on, self.changing_reads, self.is_busy) =
            (turns_on, 1, self.vendor == Dell && !turns_on);
        if turns_on {
            let target = (self.boot[TARGET].as_str())
                .filter(|_| self.boot[ENABLED] == "Once" && self.boot[MODE] == "UEFI");
            let boots_cd = match self.vendor {
                Dell => std::mem::take(&mut self.has_dell_cd),
                Supermicro => target == Some("UsbCd"),
                _ => target == Some("Cd"),
            };
            let other = if target == Some("Pxe") { "pxe" } else { "disk" };
            self.boots.push(
                self.image
                    .clone()
                    .filter(|_| boots_cd)
                    .unwrap_or(other.to_owned()),
            );
            self.boot[ENABLED] = "Disabled".into();
        }
        Ok(())
    }
}
