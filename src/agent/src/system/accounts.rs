//! Looks users and groups up in the node's own files. A static binary cannot ask the name service.

use crate::root::Root;

/// Flatcar and Fedora CoreOS keep the system's own accounts in the last two of these folders.
const FOLDERS: [&str; 3] = ["/etc", "/usr/share/baselayout", "/usr/lib"];

#[derive(Debug, PartialEq)]
pub enum Account {
    Id(u32),
    Name(String),
}

pub struct User {
    pub id: u32,
    pub group: u32,
    pub home: String,
}

pub struct Accounts {
    users: String,
    groups: String,
    is_live: bool,
}

impl Accounts {
    pub fn read(root: &Root) -> Self {
        let [users, groups] = ["passwd", "group"].map(|name| {
            let files = FOLDERS.map(|folder| root.read(&format!("{folder}/{name}")));
            String::from_utf8_lossy(&files.map(Option::unwrap_or_default).join(&b'\n')).into_owned()
        });
        Self {
            users,
            groups,
            is_live: root.is_live(),
        }
    }

    pub fn user(&self, name: &str) -> Option<User> {
        // The folder that `--root` names may hold only some of a machine's files.
        if !self.is_live && self.users.trim().is_empty() {
            return Some(User {
                id: 0,
                group: 0,
                home: format!("/home/{name}"),
            });
        }
        let fields = fields_of(&self.users, name)?;
        Some(User {
            id: fields.get(2)?.parse().ok()?,
            group: fields.get(3)?.parse().ok()?,
            home: fields.get(5)?.trim_end_matches('/').to_owned(),
        })
    }

    pub fn user_id(&self, account: &Account) -> Option<u32> {
        id_in(&self.users, account)
    }

    pub fn group_id(&self, account: &Account) -> Option<u32> {
        id_in(&self.groups, account)
    }
}

fn fields_of<'a>(table: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let mut rows = table.lines().map(|line| Vec::from_iter(line.split(':')));
    rows.find(|fields| fields[0] == name)
}

fn id_in(table: &str, account: &Account) -> Option<u32> {
    match account {
        Account::Id(id) => Some(*id),
        Account::Name(name) if name == "root" => Some(0),
        Account::Name(name) => fields_of(table, name)?.get(2)?.parse().ok(),
    }
}
