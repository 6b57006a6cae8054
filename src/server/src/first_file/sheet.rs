//! Reads a list of machines as spreadsheets save it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use ipnet::IpNet;
use tracing::warn;

use glowplug_base::fetch::Url;
use glowplug_base::mac::Mac;
use glowplug_base::text;
use glowplug_cluster::kube::names;
use glowplug_provision::cluster_file::bmc;

pub const MAX_BYTES: u64 = 8 << 20;
const SEPARATORS: &[u8] = b",;\t|";
/// How many rows of titles and notes may come before the header.
const MAX_ROWS_ABOVE: usize = 50;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Column {
    Name,
    Role,
    Mac,
    Domain,
    Ip,
    Bmc,
    Netmask,
    Gateway,
}

/// Each column's headings, in lower case and with only their letters and digits.
const HEADINGS: [(Column, &str); 8] = [
    (
        Column::Name,
        "name hostname host machine machinename node nodename server servername",
    ),
    (Column::Role, "role noderole"),
    (Column::Mac, "mac macaddress macaddr pxemac bootmac"),
    (Column::Domain, "domain fqdn domainname"),
    (Column::Ip, "ip ipaddress ipaddr address nodeip ipv4"),
    (
        Column::Bmc,
        "bmc bmcip bmcaddress bmcipaddress bmcurl bmchost idrac idracip ilo iloip ipmi ipmiip",
    ),
    (
        Column::Netmask,
        "netmask subnetmask mask prefix prefixlength",
    ),
    (Column::Gateway, "gateway defaultgateway"),
];

pub enum Address {
    /// The machine gets it by DHCP.
    Reserved(IpAddr),
    Fixed(IpNet),
}

pub struct Row {
    pub line: u64,
    pub name: String,
    /// `None` if the row has no role.
    pub is_controller: Option<bool>,
    pub mac: Option<Mac>,
    pub domain: String,
    pub address: Option<Address>,
    pub gateway: Option<IpAddr>,
    pub bmc: Option<Url>,
}

fn squeezed(text: &str) -> String {
    text.to_lowercase()
        .replace(|letter: char| !letter.is_alphanumeric(), "")
}

/// Returns the columns that a row names, if it is the header. A column's own heading beats the others.
fn columns_in(record: &StringRecord) -> Option<HashMap<Column, usize>> {
    let cells = Vec::from_iter(record.iter().map(squeezed));
    let position = |headings: &str| {
        (headings.split(' ')).find_map(|heading| cells.iter().position(|cell| cell == heading))
    };
    let columns = HashMap::<_, _>::from_iter(
        (HEADINGS.iter()).filter_map(|(column, headings)| Some((*column, position(headings)?))),
    );
    let has_any = |wanted: [Column; 2]| wanted.iter().any(|column| columns.contains_key(column));
    (has_any([Column::Name, Column::Domain]) && has_any([Column::Mac, Column::Bmc]))
        .then_some(columns)
}

pub fn read(bytes: &[u8]) -> Result<Vec<Row>> {
    ensure!(
        !bytes.starts_with(b"PK\x03\x04"),
        "it is a workbook; save its sheet as CSV"
    );
    let (source, ..) = encoding_rs::UTF_8.decode(bytes);
    let with_separator = |&separator: &u8| {
        let mut builder = csv::ReaderBuilder::new();
        builder
            .delimiter(separator)
            .has_headers(false)
            .flexible(true);
        let mut records = builder
            .from_reader(source.as_bytes())
            .into_records()
            .map_while(Result::ok);
        let found = (records.by_ref().take(MAX_ROWS_ABOVE))
            .find_map(|record| Some((columns_in(&record)?, record)));
        found.map(|(columns, header)| (columns, header, records))
    };
    let (columns, header, records) = SEPARATORS.iter().find_map(with_separator).context(
        "no row names the columns; start with one such as name,role,mac,domain,ip,bmc, of which name and either mac or bmc are needed",
    )?;
    let unused = (header.iter().enumerate()).filter(|(index, cell)| {
        !cell.trim().is_empty() && !columns.values().any(|used| used == index)
    });
    let unused = Vec::from_iter(unused.map(|(_, cell)| text::excerpt(cell.trim())));
    if !unused.is_empty() {
        warn!("these columns are not used: {}", text::first_few(&unused));
    }
    let (mut rows, mut mistakes, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let line_ends = Vec::from_iter(source.match_indices('\n').map(|(at, _)| at));
    for record in records {
        // The reader's own count of lines leaves out empty ones.
        let after = record
            .position()
            .map_or(0, |position| position.byte() as usize);
        let start = source.len() - source[after..].trim_start_matches(['\r', '\n']).len();
        let line = line_ends.partition_point(|&end| end < start) as u64 + 1;
        let cell = |column| {
            Some(plain(record.get(*columns.get(&column)?)?)).filter(|cell| !cell.is_empty())
        };
        let is_note = record
            .get(0)
            .is_some_and(|first| first.trim_start().starts_with('#'));
        if is_note || record == header || HEADINGS.iter().all(|(column, _)| cell(*column).is_none())
        {
            continue;
        }
        match row(line, &cell).and_then(|row| row.claim(&mut seen)) {
            Ok(row) => rows.push(row),
            Err(error) => mistakes.push(format!("line {line}: {error:#}")),
        }
    }
    ensure!(mistakes.is_empty(), text::mistakes(&mistakes));
    ensure!(!rows.is_empty(), "it lists no machine below its header");
    Ok(rows)
}

/// Drops the marks with which a spreadsheet keeps a cell as text, and those that stand for no value.
fn plain(cell: &str) -> &str {
    let cell = cell
        .trim()
        .trim_start_matches(['=', '\''])
        .trim_matches('"')
        .trim();
    let is_none = ["-", "\u{2013}", "\u{2014}", "n/a", "#n/a"]
        .iter()
        .any(|mark| cell.eq_ignore_ascii_case(mark));
    if is_none { "" } else { cell }
}

fn row<'a>(line: u64, cell: &dyn Fn(Column) -> Option<&'a str>) -> Result<Row> {
    let written_domain = cell(Column::Domain)
        .map(|domain| names::dns_name(domain.trim_matches('.')).context("domain"))
        .transpose()?;
    let written_name = cell(Column::Name)
        .map(|name| names::dns_name(name).context("name"))
        .transpose()?;
    let full_name = written_name
        .or(written_domain.clone())
        .context("it has no name")?;
    let name = full_name.split('.').next().unwrap_or_default().to_owned();
    let mac = cell(Column::Mac).map(mac).transpose()?;
    let bmc = cell(Column::Bmc)
        .map(|address| bmc::address(address).context("bmc"))
        .transpose()?;
    ensure!(
        mac.is_some() || bmc.is_some(),
        "{} has neither a MAC address nor a BMC; add one, or remove the row",
        text::excerpt(&name)
    );
    let address = cell(Column::Ip)
        .filter(|ip| !ip.eq_ignore_ascii_case("dhcp"))
        .map(|ip| address(ip, cell(Column::Netmask)))
        .transpose()?;
    let gateway = cell(Column::Gateway)
        .map(|gateway| names::address(gateway).context("gateway"))
        .transpose()?;
    ensure!(
        gateway.is_none() || !matches!(address, Some(Address::Reserved(_))),
        "a gateway needs a fixed address; give the ip a prefix length, such as /24, or remove the gateway"
    );
    Ok(Row {
        line,
        is_controller: cell(Column::Role).map(is_controller).transpose()?,
        domain: written_domain.unwrap_or(full_name),
        address,
        gateway,
        name,
        mac,
        bmc,
    })
}

impl Row {
    fn claim(self, seen: &mut HashSet<(&'static str, String)>) -> Result<Self> {
        let values = [
            ("name", Some(self.name.clone())),
            ("MAC address", self.mac.map(|mac| mac.to_string())),
        ];
        for (what, value) in values
            .into_iter()
            .filter_map(|(what, value)| Some((what, value?)))
        {
            ensure!(
                seen.insert((what, value.clone())),
                "the {what} {value} is repeated; each machine needs its own"
            );
        }
        Ok(self)
    }
}

fn is_controller(role: &str) -> Result<bool> {
    match squeezed(role).trim_end_matches('s') {
        "controller" | "controlplane" | "control" | "cp" | "master" => Ok(true),
        "worker" | "node" | "agent" | "compute" => Ok(false),
        _ => bail!(
            "the role {:?} is neither controller nor worker",
            text::excerpt(role)
        ),
    }
}

fn mac(cell: &str) -> Result<Mac> {
    let digits = cell.strip_prefix("0x").unwrap_or(cell);
    let groups = Vec::from_iter(
        digits
            .split(|letter: char| letter.is_whitespace() || ":-.\u{2013}".contains(letter))
            .filter(|group| !group.is_empty()),
    );
    let is_number = cell.to_uppercase().contains("E+")
        || (cell.len() < 12 && cell.bytes().all(|byte| byte.is_ascii_digit()));
    ensure!(
        !is_number,
        "the spreadsheet has turned the MAC address into the number {}; format that column as text, and type it again",
        text::excerpt(cell)
    );
    groups.join(":").parse().or_else(|_| cell.parse())
}

fn address(cell: &str, netmask: Option<&str>) -> Result<Address> {
    let cell = cell.replace(' ', "");
    let (address, mask) = match cell.split_once('/') {
        Some((address, mask)) => (address, Some(mask)),
        None => (&*cell, netmask.map(|mask| mask.trim_start_matches('/'))),
    };
    let address = names::node_address(address).context("ip")?;
    let Some(mask) = mask else {
        return Ok(Address::Reserved(address));
    };
    let from_dots = || ipnet::ip_mask_to_prefix(mask.parse().ok()?).ok();
    let prefix = mask.parse().ok().or_else(from_dots);
    let fixed = prefix.and_then(|prefix| IpNet::new(address, prefix).ok());
    fixed.map(Address::Fixed).with_context(|| {
        format!(
            "ip: {:?} is neither a prefix length, such as 24, nor a netmask",
            text::excerpt(mask)
        )
    })
}
