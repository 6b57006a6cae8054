//! The stages of a rotation that change objects in the API. A controller carries them out.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::text;
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::node_task::{NodeTask, OldPods, SecretScan};
use glowplug_cluster::rotation::KeyKind;

use super::keyring;
use crate::diagnostics;
use crate::jobs::nodes;
use crate::store::machines::{self, Record};
use crate::store::rotations::{PodChoice, Rotation};
use crate::store::{Db, Folder, node_status};

/// A kubelet renews a pod's token after 48 minutes at most, and a client reads it within another.
const TOKEN_RENEWAL_SECONDS: i64 = 50 * 60;

pub struct Api<'a> {
    db: &'a Db,
    folder: &'a Folder,
    controller: Record,
}

impl<'a> Api<'a> {
    /// Returns None if the cluster has never had etcd, and so has no objects.
    pub fn find(db: &'a Db, folder: &'a Folder) -> Result<Option<Self>> {
        if !nodes::has_had_etcd(db)? {
            return Ok(None);
        }
        let controller =
            nodes::serving_etcd(db)?.context("no controller reports a healthy etcd")?;
        Ok(Some(Self {
            db,
            folder,
            controller,
        }))
    }

    fn ask(&self, task: &NodeTask) -> Result<String> {
        diagnostics::task_output(self.db, self.folder, &self.controller, task)
    }

    /// Runs a task that answers with nothing once it is done, and otherwise with what it waits for.
    fn complete(&self, task: &NodeTask) -> Result<()> {
        let cause = self.ask(task)?;
        ensure!(cause.is_empty(), "{}", text::shorten(&cause, 600));
        Ok(())
    }

    fn encrypts(&self) -> Result<bool> {
        let mut encrypts = false;
        for record in machines::controllers(self.db)? {
            let status = node_status::get(self.db, record.id)?;
            encrypts |= status.is_some_and(|status| status.facts().encryption != Encryption::Off);
        }
        Ok(encrypts)
    }

    /// Scans etcd again and again, until a whole pass finds no Secret to rewrite. `report` is told how
    /// many have been rewritten.
    fn rewrite_secrets(&self, report: &dyn Fn(&str)) -> Result<()> {
        let key = keyring::in_use(self.db, KeyKind::EncryptionKey)?;
        let key_name = key.context("the state has no encryption key")?.id;
        let mut total = 0;
        for _ in 0..3 {
            let (mut from, total_before) = (None, total);
            loop {
                let key_name = key_name.clone();
                let answer = self.ask(&NodeTask::RewriteSecrets { key_name, from })?;
                let scan: SecretScan = serde_json::from_str(&answer)?;
                total += scan.rewritten;
                report(&format!(
                    "{total} Secret(s) rewritten; scanning etcd for old keys"
                ));
                from = scan.next;
                if from.is_none() {
                    break;
                }
            }
            if total == total_before {
                return Ok(());
            }
        }
        bail!(
            "etcd still has Secrets under an old key after three passes; is an API server running that the cluster file does not list?"
        )
    }

    pub fn update_secrets(&self, keys: &[KeyKind], report: &dyn Fn(&str)) -> Result<()> {
        if keys.contains(&KeyKind::EncryptionKey) && self.encrypts()? {
            self.rewrite_secrets(report)?;
        }
        if keys.contains(&KeyKind::ServiceAccountKey) {
            // The first answer names the Secrets that it has just renewed.
            let renew = || self.complete(&NodeTask::RenewTokenSecrets);
            renew().or_else(|_| renew())?;
        }
        Ok(())
    }

    /// Returns the old pods that remain. It restarts some, if the operator has chosen that.
    pub fn old_pods(&self, rotation: &Rotation, now: i64) -> Result<OldPods> {
        let age = now - rotation.switched_at.unwrap_or(now);
        if rotation.pods == PodChoice::Keep {
            ensure!(
                age >= TOKEN_RENEWAL_SECONDS
                    || !rotation.keys.contains(&KeyKind::ServiceAccountKey),
                "the kubelets renew the running pods' tokens within {} minute(s); --restart-pods is quicker",
                (TOKEN_RENEWAL_SECONDS - age) / 60 + 1
            );
            return Ok(OldPods::default());
        }
        let task = NodeTask::FindOldPods {
            age_seconds: age.try_into().unwrap_or_default(),
            evicts: rotation.pods == PodChoice::Restart,
        };
        Ok(serde_json::from_str(&self.ask(&task)?)?)
    }

    pub fn forget_former_cas(&self) -> Result<()> {
        self.complete(&NodeTask::ForgetFormerCas)
    }
}
