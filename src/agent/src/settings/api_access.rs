//! How a node reaches the API: through its own balancer, or at `master_address`.

use anyhow::Context;

use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::balancer::{self, BACKENDS_KEY, MAX_BACKENDS};
use glowplug_cluster::kube::control_plane::API_PORT;
use glowplug_cluster::kube::names;

/// What the caller of `NodeSettings::read_shared` already knows about the way to the API.
#[derive(Default)]
pub struct ApiAccess {
    /// The URL that `master_address` gives.
    pub master_address: Option<String>,
    /// The URLs behind the balancer, unless the settings list their own.
    pub backends: Vec<String>,
}

impl ApiAccess {
    /// Adds what `api_backends` says.
    pub(super) fn read(self, fields: &mut Fields<'_>) -> Self {
        let parse = |input: &str| {
            let url = names::with_default_port(names::api_server(input)?, API_PORT);
            (url != balancer::URL)
                .then_some(url)
                .context("this is the balancer's own address; list the controllers")
        };
        let items = fields.one_or_more(BACKENDS_KEY);
        if let Some(item) = items.get(MAX_BACKENDS) {
            item.reject(format_args!("list at most {MAX_BACKENDS} API servers"));
        }
        let listed: Vec<_> = items.iter().filter_map(|item| item.parse(parse)).collect();
        Self {
            // A rollout that holds back a new `master_address` gives the balancer's address instead.
            master_address: self.master_address.filter(|url| url != balancer::URL),
            backends: if listed.is_empty() {
                self.backends
            } else {
                listed
            },
        }
    }

    /// Returns the URL for the kubelet, if these settings give one.
    pub(super) fn kubelet_url(&self) -> Option<String> {
        let through_balancer = (!self.backends.is_empty()).then(|| balancer::URL.to_owned());
        self.master_address.clone().or(through_balancer)
    }
}
