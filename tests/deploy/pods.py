"""Runs what the chart renders, in the way that Kubernetes would, without Kubernetes.

A pod is the broker's process in network, mount and host name namespaces of its own, with the template's user, command,
environment and volumes. Its root file system has the machine's libraries and shell. A Service is a TCP proxy, and DNS is
a hosts file. There is no scheduler, and resource limits and seccomp profiles are not applied.
"""

import http.client
import os
import re
import select
import shlex
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from chart import NAMESPACE, of_kind, selects

from brokers import Server, write_script
from clusters import wait_for
from networks import Hosts, ip

DOMAIN = f"{NAMESPACE}.svc.cluster.local"
NODE_ADDRESS = "192.0.2.250"
EXTERNAL_DNS = "external-dns.alpha.kubernetes.io/hostname"
# These stand in for the resource limits, from which the broker would size itself.
LIMITS = {"GEMINGA_CORES": str(min(os.sched_getaffinity(0))), "GEMINGA_MEMORY": "256M"}
LIMITS["GEMINGA_SEGMENT_SIZE"] = "4M"


def expand(text, variables):
    """As in Kubernetes, a reference to a variable that is not defined stays as it is."""
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


def write_secret_volume(directory, source, secret, group):
    """As the kubelet does, it writes a new directory and then switches one link to that directory."""
    directory.mkdir(exist_ok=True)
    (version := directory / f"..{len(os.listdir(directory))}").mkdir()
    for item in source["items"]:
        (file := version / item["path"]).write_text(secret[item["key"]])
        os.chown(file, 0, group)
        file.chmod(source["defaultMode"])
        if not (link := directory / item["path"]).is_symlink():
            link.symlink_to(f"..data/{item['path']}")
    (directory / "..next").symlink_to(version.name)
    (directory / "..next").replace(directory / "..data")


class Pod(Server):
    """Each launch takes the StatefulSet's present template, and a new address."""

    kind = "pod"

    def __init__(self, kubernetes, index):
        self.kubernetes, self.index = kubernetes, index
        self.name = f"{kubernetes.stateful_set['metadata']['name']}-{index}"
        super().__init__(kubernetes.directory / self.name)
        self.volumes = self.directory / "volumes"
        self.volumes.mkdir(parents=True)

    def launch(self):
        self.template = self.kubernetes.stateful_set["spec"]["template"]
        self.spec = self.template["spec"]
        (self.container,) = self.spec["containers"]
        self.labels = self.template["metadata"]["labels"] | {
            "statefulset.kubernetes.io/pod-name": self.name,
            "apps.kubernetes.io/pod-index": str(self.index),
        }
        self.host = self.kubernetes.network.add_host()
        self.write_volumes()
        super().launch()
        self.kubernetes.publish_names()

    def write_volumes(self):
        group = self.spec["securityContext"]["fsGroup"]
        for claim in self.kubernetes.stateful_set["spec"]["volumeClaimTemplates"]:
            volume = self.volumes / claim["metadata"]["name"]
            (volume / "lost+found").mkdir(0o700, parents=True, exist_ok=True)
            os.chown(volume, 0, group)
            volume.chmod(0o2775)
        for volume in self.spec.get("volumes", []):
            source = volume["secret"]
            secret = self.kubernetes.secrets[source["secretName"]]
            write_secret_volume(self.volumes / volume["name"], source, secret, group)

    def environment(self):
        fields = {f"metadata.labels['{name}']": value for name, value in self.labels.items()}
        fields["metadata.name"] = self.name
        variables = {"PATH": "/opt/bin:/usr/bin:/bin", **LIMITS}
        for one in self.container["env"]:
            if "value" in one:
                variables[one["name"]] = expand(one["value"], variables)
            else:
                variables[one["name"]] = fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
        return variables

    def mounts(self):
        """Each source, its place in the container, and whether it is read-only."""
        yield from (
            (path, path, True)
            for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/ssl")
            if os.path.exists(path)
        )
        yield from ((path, path, False) for path in ("/dev", "/proc", "/sys"))
        yield self.kubernetes.programs, "/opt/bin", True
        yield self.kubernetes.inside.path, "/etc/hosts", True
        for one in self.container["volumeMounts"]:
            yield self.volumes / one["name"], one["mountPath"], one.get("readOnly", False)

    def entrance(self):
        """The start of a command that runs in the container."""
        # The mounts exist only in the container's namespace, so removing the directory never follows them.
        root, steps = self.directory / "root", [["hostname", self.name]]
        root.mkdir(exist_ok=True)
        security, user = self.container["securityContext"], self.spec["securityContext"]
        access = "ro" if security["readOnlyRootFilesystem"] else "rw"
        steps += [["mount", "--bind", "-o", access, root, root]]
        for source, place, is_read_only in self.mounts():
            (target := root / place.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            target.mkdir(exist_ok=True) if os.path.isdir(source) else target.touch()
            steps += [["mount", "-o", "bind,ro" if is_read_only else "rbind", source, target]]
        script = "".join(f"{shlex.join(map(str, step))}\n" for step in steps) + 'exec "$@"'
        assert security["capabilities"] == {"drop": ["ALL"]}
        assert security["allowPrivilegeEscalation"] is False
        return [
            *self.host.prefix,
            *("unshare", "--mount", "--uts", "sh", "-ec", script, "sh", "chroot", str(root)),
            *("setpriv", f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}"),
            *(f"--groups={user['fsGroup']}", "--bounding-set=-all", "--no-new-privs"),
            *("env", "-i", *(f"{name}={value}" for name, value in self.environment().items())),
        ]

    def command(self):
        words = self.container["command"] + self.container["args"]
        return self.entrance() + [expand(word, self.environment()) for word in words]

    def port(self, name_or_number):
        ports = self.container["ports"]
        (port,) = (one for one in ports if name_or_number in (one["name"], one["containerPort"]))
        return port["containerPort"]

    def passes(self, probe):
        asked = self.container[probe]["httpGet"]
        address = (self.host.address, self.port(asked["port"]))
        # The kubelet does not verify a pod's certificate.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = (
            http.client.HTTPSConnection(*address, timeout=10, context=unverified)
            if asked["scheme"] == "HTTPS"
            else http.client.HTTPConnection(*address, timeout=10)
        )
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", asked["path"])
            return 200 <= connection.getresponse().status < 400
        return False

    def serves(self):
        return all(map(self.passes, ["startupProbe", "livenessProbe", "readinessProbe"]))

    def listening_ports(self):
        rows = [line.split() for line in Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines()]
        return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}

    def delete(self):
        self.check_alive()
        assert self.stop(signal.SIGTERM) == 0
        self.kubernetes.publish_names()


class Proxy(socketserver.ThreadingTCPServer):
    """One port of a Service. `backends` gives the addresses that may take a connection."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address, backends):
        super().__init__(address, None)
        self.backends = backends
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, request, _):
        backend = next(self.backends(), None)
        if backend is None:
            return
        with suppress(OSError), socket.create_connection(backend) as upstream:
            while True:
                for source in select.select([request, upstream], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (upstream if source is request else request).sendall(data)


class Kubernetes:
    """One namespace. This process's clients are inside it, unless they run under `from_outside`."""

    def __init__(self, directory, binary, network):
        self.directory, self.network = directory, network
        self.programs = directory / "bin"
        self.programs.mkdir()
        shutil.copy(binary, self.programs / "geminga")
        self.inside, self.clients = Hosts(directory / "pod-hosts"), Hosts(directory / "hosts")
        self.clients.use()
        self.secrets, self.objects, self.pods, self._proxies = {}, [], [], []
        self.outside_names, self._service_names = {}, {}

    def close(self):
        self._close_proxies()
        for pod in self.pods:
            pod.stop(signal.SIGKILL)
            shutil.rmtree(pod.volumes)
            print(f"-- {pod.name}\n{pod.log_tail(30)}")
        shutil.rmtree(self.programs)

    def _close_proxies(self):
        while self._proxies:
            (proxy := self._proxies.pop()).shutdown()
            proxy.server_close()

    def apply(self, objects):
        """Starts the pods that are missing, and leaves the others on their old template."""
        self.objects = objects
        (self.stateful_set,) = of_kind(objects, "StatefulSet")
        self._close_proxies()
        for number, service in enumerate(of_kind(objects, "Service"), 1):
            if service["spec"].get("clusterIP") != "None":
                self._serve(service, f"192.0.2.{number}")
        assert self.stateful_set["spec"]["podManagementPolicy"] == "Parallel"
        for index in range(len(self.pods), self.stateful_set["spec"]["replicas"]):
            self.pods.append(Pod(self, index))
            self.pods[-1].launch()

    def await_ready(self):
        for pod in self.pods:
            wait_for(f"{pod.name} to be ready", lambda pod=pod: pod.check_alive() or pod.serves())

    def roll(self):
        """Replaces the pods one at a time, from the last, as an update does."""
        for pod in reversed(self.pods):
            pod.delete()
            pod.launch()
            self.await_ready()

    def endpoints(self, service):
        for pod in self.pods:
            is_selected = pod.pid and selects(service["spec"]["selector"], pod.labels)
            takes_unready = service["spec"].get("publishNotReadyAddresses")
            if is_selected and (takes_unready or pod.passes("readinessProbe")):
                yield pod

    def _serve(self, service, address):
        kind, metadata = service["spec"].get("type"), service["metadata"]
        if kind == "NodePort":
            address = NODE_ADDRESS
        elif kind == "LoadBalancer":
            self.outside_names[metadata["annotations"][EXTERNAL_DNS]] = address
        else:
            self._service_names[f"{metadata['name']}.{DOMAIN}"] = address
        ip(f"address replace {address}/32 dev lo")
        for port in service["spec"]["ports"]:

            def backends(target=port["targetPort"]):
                return ((pod.host.address, pod.port(target)) for pod in self.endpoints(service))

            self._proxies.append(Proxy((address, port.get("nodePort", port["port"])), backends))

    def publish_names(self):
        names, governing = dict(self._service_names), self.stateful_set["spec"]["serviceName"]
        for service in of_kind(self.objects, "Service"):
            if service["metadata"]["name"] == governing:
                for pod in self.endpoints(service):
                    names[f"{pod.name}.{governing}.{DOMAIN}"] = pod.host.address
        self.inside.write(names)
        self.clients.write(names)

    @contextmanager
    def from_outside(self):
        """Meanwhile, this process's clients resolve only the outside names."""
        self.clients.write(self.outside_names)
        yield
        self.publish_names()

    def shell(self, script):
        """Runs commands in a terminal whose `kubectl exec -i FIRST-POD --` enters the first pod."""
        (terminal := self.directory / "terminal").mkdir(exist_ok=True)
        check = f'[ "$1 $2 $3 $4" = "exec -i {self.pods[0].name} --" ]; shift 4'
        enter = f'{check}; exec {shlex.join(self.pods[0].entrance())} "$@"'
        write_script(terminal / "kubectl", ["sh", "-ec", enter, "kubectl"])
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=terminal,
            env={"PATH": f"{terminal}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout
