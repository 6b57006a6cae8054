//! Checks the add-ons against the systems that the machines run.

use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::control_plane::ControlPlane;
use glowplug_cluster::kube::manifests::cilium;

use super::machines::Machine;

/// Warns if Cilium cannot start on the kernel of some machine's current release. This is not an
/// error, because the machine may run an older release.
pub fn warn_of_old_cilium(fields: &Fields<'_>, plane: &ControlPlane, machines: &[Machine]) {
    let image = &plane.images["cilium_agent"];
    let has_new_kernel =
        |machine: &&Machine| machine.provisioning.os.provisioner.follows_mainline_linux();
    if plane.components.cilium
        && let Some(fixed) = cilium::upgrade_for_linux_7_2(image)
        && let Some(machine) = machines.iter().find(has_new_kernel)
    {
        fields.warnings().add(format_args!(
            "{}: Cilium's image {image} cannot start on Linux 7.2, which {} has had since \
             September 2026; set `container_images: {{cilium_agent: quay.io/cilium/cilium:{fixed}, \
             cilium_operator: quay.io/cilium/operator-generic:{fixed}}}`",
            machine.member.name,
            machine.provisioning.os.provisioner.id()
        ));
    }
}
