use super::order::StagedChange;
use super::*;
use crate::etcd_copy::EtcdCopy;
use crate::identity::{ControlPlaneNames, Identity, Names, role_name};
use crate::kube::balancer::BACKENDS_KEY;
use crate::kube::control_plane::Encryption;
use crate::kube::defaults::{Baseline, Defaults};
use crate::kube::upgrade::NodeFacts;
use crate::running::Digests;

fn configuration(name: &str, minor: &str, staged: &[StagedChange]) -> Configuration {
    let is_controller = name.starts_with('c');
    let pick = |change| ["old", "new"][usize::from(staged.contains(&change))];
    let api_host = format!("{}.example.com", pick(StagedChange::ApiName));
    Configuration {
        identity: Identity {
            domain: name.into(),
            is_controller,
            macs: Vec::new(),
        },
        names: Some(Names {
            addresses: Vec::new(),
            api_url: format!("https://{api_host}:6443"),
            control_plane: is_controller.then(|| ControlPlaneNames {
                api: [api_host].into(),
                etcd: ["c1".into(), "c2".into()].into(),
                issuer: pick(StagedChange::TokenIssuer).into(),
                ..Default::default()
            }),
        }),
        facts: NodeFacts {
            baseline: Baseline {
                defaults: Defaults::WITHOUT_KEY,
                kubernetes_version: format!("v1.{minor}.0"),
            },
            fixed: [("role".into(), role_name(is_controller).into())].into(),
            encryption: match is_controller && staged.contains(&StagedChange::Encryption) {
                true => Encryption::On,
                false => Encryption::Off,
            },
        },
        settings: Digests::from_iter(
            (staged.contains(&StagedChange::LocalEtcd))
                .then(|| (BACKENDS_KEY.into(), String::new())),
        ),
    }
}

/// Plans a rollout. Each word of `machines` is `NAME=MINOR`: a machine and the minor version that
/// it runs. A machine in parentheses is left out of the rollout. One that ends in `?` is not
/// enrolled.
fn plan(
    machines: &str,
    minor: u16,
    staged: &[StagedChange],
    reboots: bool,
) -> Result<Vec<(String, RolloutStep)>> {
    let machine = |(id, word): (i64, &str)| {
        let (name, old) = word.trim_matches(['(', ')', '?']).split_once('=').unwrap();
        let changes_all = [StagedChange::ApiName, StagedChange::LocalEtcd]
            .iter()
            .any(|change| staged.contains(change));
        Machine {
            id,
            name: name.into(),
            state: match word.ends_with('?') {
                true => State::Installed { window: None },
                false => State::Enrolled,
            },
            etcd: EtcdCopy::Absent,
            etcd_health: None,
            heard_at: None,
            runs: Some(configuration(name, old, &[])),
            wanted: Some(configuration(name, &minor.to_string(), staged)),
            is_behind: old != minor.to_string()
                || changes_all
                || (name.starts_with('c') && !staged.is_empty()),
            is_rolling_controller: false,
            is_switched_off: false,
            missing_secrets: Vec::new(),
        }
    };
    let words = || (0..).zip(machines.split(' '));
    let cluster = ClusterState {
        machines: words().map(machine).collect(),
        had_etcd: false,
        has_rollout: false,
        in_jobs: Vec::new(),
        file_problem: None,
        now: 1_000_000,
    };
    let chosen = words().filter(|(_, word)| machines.contains('(') && !word.starts_with('('));
    let machines = &Vec::from_iter(chosen.map(|(id, _)| id));
    let action = RollOut {
        machines,
        skipped: &[],
        reboots: &words().filter(|_| reboots).map(|(id, _)| id).collect(),
        pace: &Pace::default(),
    };
    let waves = action.check(&cluster)?.waves;
    let steps = waves.into_iter().flat_map(|wave| wave.steps);
    let named = |step: RolloutStep| (cluster.machines[step.machine as usize].name.clone(), step);
    Ok(steps.map(named).collect())
}

/// Returns the steps as machine names, or else the error. A step that holds a change back ends in
/// `-`, and a step that reboots ends in `!`.
fn order(machines: &str, minor: u16, staged: &[StagedChange], reboots: bool) -> String {
    let word = |(name, step): &(String, RolloutStep)| {
        let marks = [(!step.held_back.is_empty(), "-"), (step.reboots, "!")];
        let marks = marks.map(|(is_on, mark)| if is_on { mark } else { "" });
        format!("{name}{}", marks.concat())
    };
    match plan(machines, minor, staged, reboots) {
        Ok(steps) => Vec::from_iter(steps.iter().map(word)).join(" "),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn controllers_go_first_and_get_a_second_step_for_changes_that_need_them_all() {
    let (all, encrypt) = ("c1=33 c2=33 c3=33 w1=33", &[StagedChange::Encryption]);
    assert_eq!(order(all, 33, &[], false), "");
    assert_eq!(order(all, 33, &[], true), "c1! c2! c3! w1!");
    assert_eq!(order(all, 34, &[], true), "c1 c2 c3! c1! c2! w1!");
    assert_eq!(order(all, 33, encrypt, false), "c1- c2- c3 c1 c2");
    assert_eq!(order("c1=33 (c2=33)", 33, encrypt, false), "c1-");
    assert_eq!(order("c1=33 c2=33?", 33, encrypt, false), "c1-");
    assert_eq!(order("c1=34 w1=32", 34, &[], false), "w1");
}

#[test]
fn a_new_issuer_and_api_name_are_accepted_everywhere_before_they_are_used() {
    let staged = [StagedChange::TokenIssuer, StagedChange::ApiName];
    let steps = plan("c1=33 c2=33 w1=33", 33, &staged, false).unwrap();
    let overrides = |(name, step): &(String, RolloutStep)| {
        let values = step.overrides.iter().map(|(_, value)| value.to_string());
        format!("{name} {}", Vec::from_iter(values).join(" ")).replace(['"'], "")
    };
    assert_eq!(
        Vec::from_iter(steps.iter().map(overrides)),
        [
            "c1 https://old.example.com:6443 old [old.example.com,new.example.com] [new,old]",
            "c2 [old.example.com] [old]",
            "c1 [old.example.com] [old]",
            "w1 ",
        ]
    );
    let alone = order("(c1=33) w1=33", 33, &staged, false);
    assert!(alone.contains("the certificate of c1 lacks"), "{alone}");
}

#[test]
fn no_api_server_restarts_for_the_balancers_until_every_worker_has_one() {
    let order = |machines| order(machines, 33, &[StagedChange::LocalEtcd], false);
    assert_eq!(order("c1=33 c2=33 w1=33 w2=33"), "c1- c2- w1 w2 c2 c1");
    assert_eq!(order("c1=33 c2=33"), "c1 c2");
    // With w2 left out, one controller still applies the add-ons again.
    assert_eq!(order("c1=33 c2=33 w1=33 (w2=33)"), "c1- c2- w1 c1-");
    let steps = plan("c2=33 c1=33 w1=33", 33, &[StagedChange::LocalEtcd], false).unwrap();
    assert_eq!(
        steps[0].1.overrides,
        [
            ("etcd_servers", ["c2", "c1"].into()),
            ("api_servers", ["old.example.com"].into()),
            ("external_apiserver_port", "6443".into()),
        ]
    );
    assert_eq!(steps.last().unwrap().1.overrides, []);
}

#[test]
fn versions_stay_within_kubernetes_skew() {
    for (machines, minor, cause) in [
        (
            "c1=32 w1=32",
            34,
            "c1: kubernetes_version would go from v1.32.0 to v1.34.0, which skips",
        ),
        ("c1=34", 33, "downgrade"),
        ("w1=32", 34, "skips"),
        ("(c1=33) w1=33", 34, "controllers first"),
        ("c1=33? w1=33", 34, "controllers first"),
        ("c1=34 (c2=33)", 35, "c2: "),
        ("c1=34 c2=33?", 35, "c2: "),
        ("c1=33 (w1=30)", 34, "too old"),
        ("c1=33 w1=30", 34, "too old"),
    ] {
        let message = order(machines, minor, &[], false);
        assert!(message.contains(cause), "{machines}: {message}");
    }
}

#[test]
fn a_worker_with_an_unsupported_version_does_not_block_other_machines() {
    assert_eq!(order("c1=34 w1=99 w2=33", 34, &[], false), "w2");
    assert_eq!(order("(c1=34) (w1=20) w2=33", 34, &[], false), "w2");
}
