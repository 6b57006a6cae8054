//! A cluster file's Butane snippets, and which machines they are for.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::ignition::load::{self, ReadBy};
use crate::ignition::version::{self, Spec};
use crate::ignition::{Config, MAX_CONFIG_BYTES};
use crate::sys::files;
use crate::yaml::{Content, Field};

/// Matchbox answers with an empty config for anything newer.
const NEWEST_SPEC: Spec = Spec::V3(4);

/// Translates one snippet, which is Butane's text or the name of a file.
pub type Translate<'a> = dyn Fn(&Field<'_>, ReadBy) -> Option<Config> + 'a;

/// Snippets for every machine, or as in Typhoon a list for each machine's name.
#[derive(Default)]
pub struct Snippets<'a> {
    common: Arc<[Config]>,
    by_name: HashMap<String, (Field<'a>, Arc<[Config]>)>,
}

impl<'a> Snippets<'a> {
    pub fn read(
        field: Option<Field<'a>>,
        translate: &impl Fn(&Field<'_>) -> Option<Config>,
    ) -> Self {
        let list = |field: &Field<'_>| field.one_or_more().iter().filter_map(translate).collect();
        match field {
            Some(field) if field.is_map() => Self {
                by_name: field
                    .entries()
                    .into_iter()
                    .map(|(name, own)| (name.to_lowercase(), (own.clone(), list(&own))))
                    .collect(),
                ..Self::default()
            },
            field => Self {
                common: field.as_ref().map(list).unwrap_or_default(),
                ..Self::default()
            },
        }
    }

    pub fn take(
        &mut self,
        name: &str,
        own: Option<Field<'_>>,
        translate: &impl Fn(&Field<'_>) -> Option<Config>,
    ) -> Arc<[Config]> {
        let named = self
            .by_name
            .remove(name)
            .map_or(self.common.clone(), |(_, list)| list);
        own.map_or(named, |own| {
            own.one_or_more().iter().filter_map(translate).collect()
        })
    }

    pub fn reject_unclaimed(&self) {
        for (field, _) in self.by_name.values() {
            field.reject("no machine has this name");
        }
    }
}

/// With an `exposure`, a secret is refused for that reason.
pub fn load(
    field: &Field<'_>,
    folder: &Path,
    exposure: Option<&'static str>,
    read_by: ReadBy,
    note: &dyn Fn(&Path),
) -> Result<Config> {
    let options = load::Options {
        files_dir: Some(folder),
        strict: true,
        read_by,
    };
    let config = match &field.node.content {
        Content::Scalar { text, .. } if text.contains(": ") || text.contains(['\n', '{']) => {
            load::load("the snippet", text.as_bytes(), options)?.config
        }
        Content::Scalar { text, .. } => {
            note(&folder.join(text));
            load::load(
                text,
                &files::read(&folder.join(text), MAX_CONFIG_BYTES)?,
                options,
            )?
            .config
        }
        Content::Map(_) => load::load_tree("the snippet", field.node, options)?,
        _ => bail!("expected Butane, or the name of a file that holds it"),
    };
    ensure!(
        (Spec::V3(0)..=NEWEST_SPEC).contains(&version::of(&config)?),
        "Matchbox passes on Ignition spec 3.0 to 3.4 only; use flatcar 1.1.0 or fcos 1.5.0 at most"
    );
    ensure!(
        !has_oem_source(&config),
        "Matchbox does not know Flatcar's oem: URLs, and would serve an empty config; embed the file, or fetch it over HTTP"
    );
    match crate::ignition::secrets::first_in(&config).zip(exposure) {
        Some((secret, exposure)) => Err(anyhow::anyhow!(exposure)).context(secret),
        None => Ok(config),
    }
}

fn has_oem_source(config: &Config) -> bool {
    let is_oem = |source: &str| {
        source
            .get(..4)
            .is_some_and(|scheme| scheme.eq_ignore_ascii_case("oem:"))
    };
    config.resources().any(|resource| is_oem(resource.url()))
}
