//! `geminga serve`: starts the broker's parts in order, and stops them on a signal.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use sd_notify::NotifyState;
use tokio::sync::mpsc::unbounded_channel;

use super::config::{self, Flags, Machine, Settings};
use super::output::{counted, print};
use super::{Failure, block_on, join, stop_signal};
use crate::catalog::{Catalog, FileStore};
use crate::control::{self, Loaded, Membership, Peers, Ports, Site};
use crate::model::auth::Authenticator;
use crate::model::units::{MIB, format_size};
use crate::runtime::{Audit, host};
use crate::shard::{Config, Gatekeeper, Protocol, Running, data_dir};

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let machine = Machine::find().map_err(Failure::failed)?;
    let settings = config::load(flags, &machine).map_err(Failure::usage)?;
    let logs = tracing_subscriber::fmt()
        .with_max_level(settings.log_level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false);
    if settings.logs_json {
        logs.json().flatten_event(true).init()
    } else {
        logs.init()
    }
    // A core that died alone would leave the others acknowledging beside a hole.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let logs_json = settings.logs_json;
    block_on(serve(settings, &machine)).map_err(|failure| {
        if !logs_json {
            return failure;
        }
        tracing::error!("{}", failure.message);
        Failure { message: String::new(), ..failure }
    })
}

async fn serve(mut settings: Settings, machine: &Machine) -> Result<(), Failure> {
    let mut stop = stop_signal()?;
    // Files of keys are read again unasked, and those who ask all the same must not end the broker.
    let _hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())
        .map_err(Failure::failed)?;
    let security = &settings.site.security;
    let loaded = Loaded {
        fingerprints: security.fingerprints(),
        tls: security.load_tls().map_err(Failure::usage)?,
    };
    let authenticator = security
        .authenticates()
        .then(|| security.load_authenticator())
        .transpose()
        .map_err(Failure::usage)?;
    let _lock = data_dir::take(&settings.site.config.data_dir).map_err(Failure::failed)?;
    let (for_cores, for_control) = listen_on_all(settings.site.bind, &mut settings.site.ports)?;

    let (home, catalog, _pool_locks) = match &settings.cluster {
        Some(cluster) => tokio::select! {
            opened = join::open_cluster(&settings, cluster) => opened.map(|(home, catalog)| (Some(home), catalog, Vec::new()))?,
            () = &mut stop => return Ok(()),
        },
        None => {
            let catalog = open_catalog(&settings)?;
            let locks = take_pools(&settings, &catalog).map_err(Failure::failed)?;
            (None, catalog, locks)
        }
    };
    let peer_address = settings
        .cluster
        .as_ref()
        .map(|cluster| SocketAddr::new(settings.site.bind, cluster.peer_port));
    let for_peers = peer_address.map(|address| listen(address, "--peer-port")).transpose()?;
    let tier = join::open_tier(&settings)?;
    if let Some(why) = settings.choose_io().map_err(Failure::failed)? {
        tracing::warn!(
            "using the portable runtime, which is as durable and takes more CPU, since {why}"
        );
    }
    if settings.may_shrink_segments {
        fit_segments(&mut settings.site.config, catalog.snapshot().broker.shards);
    }
    let gatekeeper = start_gatekeeper(authenticator, settings.audit_log.take())?;
    let site = settings.site;
    warn_of_risks(&site, machine);
    let ((to_control, errands), (refer, referrals)) = (unbounded_channel(), unbounded_channel());
    let running = Running::start(
        site.config.clone(),
        catalog.clone(),
        Arc::new(gatekeeper),
        for_cores,
        (to_control, refer),
        tier,
    )
    .map_err(Failure::failed)?;
    let (mut membership, mut peers) = (None, None);
    if let Some((home, (listener, address))) = home.zip(for_peers) {
        peers = Some(Peers::new(adopt(listener).map_err(Failure::failed)?, home.secret()));
        membership = Some(Membership::start(
            home,
            catalog.clone(),
            running.cores(),
            join::member(&site, address.port()),
        ));
    }

    let banner = banner(
        &site,
        catalog.snapshot().shards().count(),
        settings.store.as_ref().map(|store| &*store.url),
    );
    // Admin calls are answered during a handover too.
    let life = async {
        if let Some(membership) = &membership {
            membership.settled().await;
        }
        print(banner)?;
        tell_systemd(NotifyState::Ready);
        stop.await;
        tell_systemd(NotifyState::Stopping);
        if let Some(membership) = membership {
            membership.stop().await;
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        biased;
        outcome = life => outcome?,
        never = control::serve(for_control, (errands, referrals), catalog, running.cores(), site, loaded, peers) => match never {},
    }
    running.stop().map_err(Failure::failed)?;
    tracing::info!("stopped cleanly");
    Ok(())
}

fn start_gatekeeper(
    authenticator: Option<Authenticator>,
    audit_log: Option<PathBuf>,
) -> Result<Gatekeeper, Failure> {
    let audit = audit_log.map(|path| {
        Audit::start(path.clone()).map_err(|error| {
            Failure::failed(format!("cannot write the audit log {}: {error}", path.display()))
        })
    });
    Gatekeeper::new(authenticator, audit.transpose()?)
        .map_err(|error| Failure::failed(format!("cannot start a thread: {error}")))
}

fn adopt(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener))
}

fn warn_of_risks(Site { config, security, bind, ports, advertise, .. }: &Site, machine: &Machine) {
    for warning in machine.warnings(config) {
        tracing::warn!("{warning}");
    }
    if !bind.is_loopback() && !security.authenticates() {
        tracing::warn!(
            "there is no authentication: whoever can reach {bind} can read, write and delete every topic"
        );
    } else if !bind.is_loopback()
        && ports.native.or(ports.pulsar).or(ports.kafka).or(ports.http).is_some()
    {
        tracing::warn!(
            "tokens and passwords cross the network in the clear on the ports without TLS; set those to off"
        );
    }
    if security.authenticates() && security.super_users.is_empty() {
        tracing::warn!("there are no --super-users, so nobody can create a tenant");
    }
    if advertise.is_none() && host::is_in_memory(&config.data_dir).unwrap_or(false) {
        tracing::warn!(
            "{} is on tmpfs, so nothing in it outlasts a reboot",
            config.data_dir.display()
        );
    }
}

/// It does nothing unless systemd has asked to be told.
fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd: {error}");
    }
}

fn take_pools(settings: &Settings, catalog: &Catalog) -> Result<Vec<File>, String> {
    let root = &settings.site.config.data_dir;
    settings
        .pool_dirs
        .iter()
        .try_for_each(|(name, directory)| data_dir::link_pool(root, name, directory))?;
    catalog
        .snapshot()
        .pools()
        .filter_map(|(name, _)| Some(data_dir::take_pool(root, name?)))
        .collect()
}

type Listeners = (Vec<(Protocol, TcpListener)>, Ports<tokio::net::TcpListener>);

/// Each port of 0 is replaced by the one that it got.
fn listen_on_all(bind: IpAddr, ports: &mut Ports) -> Result<Listeners, Failure> {
    let on = |port: &mut Option<u16>, flag| {
        let Some(port) = port else { return Ok(None) };
        let (listener, address) = listen(SocketAddr::new(bind, *port), flag)?;
        *port = address.port();
        Ok::<_, Failure>(Some(listener))
    };
    let on_control = |port: &mut Option<u16>, flag| {
        on(port, flag)?.map(adopt).transpose().map_err(Failure::failed)
    };
    let plain = [
        (Protocol::Native, on(&mut ports.native, "--port")?),
        (Protocol::Pulsar, on(&mut ports.pulsar, "--pulsar-port")?),
        (Protocol::Kafka, on(&mut ports.kafka, "--kafka-port")?),
    ];
    let for_control = Ports {
        native: None,
        pulsar: None,
        kafka: None,
        http: on_control(&mut ports.http, "--http-port")?,
        native_tls: on_control(&mut ports.native_tls, "--tls-port")?,
        pulsar_tls: on_control(&mut ports.pulsar_tls, "--pulsar-tls-port")?,
        kafka_tls: on_control(&mut ports.kafka_tls, "--kafka-tls-port")?,
        https: on_control(&mut ports.https, "--https-port")?,
    };
    Ok((
        plain.into_iter().filter_map(|(protocol, listener)| Some((protocol, listener?))).collect(),
        for_control,
    ))
}

/// A shard needs a few segments beyond its data, so each gets at most a sixteenth of its share of the disk.
fn fit_segments(config: &mut Config, shards: u32) {
    if let Ok(space) = File::open(&config.data_dir).and_then(|directory| host::space_of(&directory))
    {
        let most_bytes = space.total_bytes / 16 / u64::from(shards).max(config.cores.len() as u64);
        config.segment_bytes =
            config.segment_bytes.min((most_bytes / MIB as u64).max(1) * MIB as u64);
    }
}

fn listen(address: SocketAddr, flag: &str) -> Result<(TcpListener, SocketAddr), Failure> {
    let bound = host::listen(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(address, listener)| (listener, address)).map_err(|error| {
        Failure::failed(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "port {} is in use on {}; stop what is using it, or choose another with {flag}",
                    address.port(),
                    address.ip()
                )
            }
            io::ErrorKind::AddrNotAvailable => {
                format!("this machine has no address {}; choose another with --bind", address.ip())
            }
            _ => format!("cannot listen on {address}: {error}; choose another port with {flag}"),
        })
    })
}

fn open_catalog(settings: &Settings) -> Result<Catalog, Failure> {
    let Config { data_dir: path, cluster_name, .. } = &settings.site.config;
    data_dir::check_catalog_exists(path).map_err(Failure::failed)?;
    let catalog = FileStore::open(path)
        .and_then(|store| Catalog::open(Box::new(store), cluster_name, settings.policies))
        .map_err(Failure::failed)?;
    data_dir::mark_format(path).map(|()| catalog).map_err(Failure::failed)
}

fn banner(site: &Site, shards: usize, store: Option<&str>) -> String {
    let (cores, ports) = (&site.config.cores, site.ports);
    let cpus: Vec<_> = cores.iter().map(|core| core.cpu.to_string()).collect();
    let memory = format_size(site.config.memory_bytes());
    let urls = |both: [(&str, Option<u16>); 2]| {
        let urls = both.into_iter().filter_map(|(scheme, port)| {
            Some(format!("{scheme}://{}", SocketAddr::new(site.bind, port?)))
        });
        urls.reduce(|plain, secure| format!("{plain} {secure}")).unwrap_or_else(|| "off".into())
    };
    let native = urls([("geminga", ports.native), ("geminga+tls", ports.native_tls)]);
    let pulsar = urls([("pulsar", ports.pulsar), ("pulsar+ssl", ports.pulsar_tls)]);
    let kafka = urls([("PLAINTEXT", ports.kafka), ("SSL", ports.kafka_tls)]);
    let admin = urls([("http", ports.http), ("https", ports.https)]);
    let console = admin
        .split(' ')
        .next()
        .unwrap_or_default()
        .replace("0.0.0.0", "127.0.0.1")
        .replace("[::]", "[::1]");
    let first = native.split(' ').next().filter(|url| *url != super::DEFAULT_URL);
    let url = first.map(|url| format!(" --url {url}")).unwrap_or_default()
        + if site.security.authenticates() { " --token TOKEN" } else { "" };
    format!(
        "Geminga {} is serving\n  \
           native  {native}\n  \
           pulsar  {pulsar}\n  \
         kafka   {kafka}\n  \
           admin   {admin}\n  \
         console {console}/console/\n  \
           data    {}\n  \
           cores   {} on CPUs {} with {} I/O, within {memory}\n\
         Try: echo hello | geminga produce demo{url} && geminga consume demo --from earliest --count 1{url}",
        env!("CARGO_PKG_VERSION"),
        match (site.config.data_dir.display(), store) {
            (directory, None) => directory.to_string(),
            (directory, Some(store)) if site.advertise.is_some() => format!(
                "{store}, as cluster {}, with a cache in {directory}",
                site.config.cluster_name
            ),
            (directory, Some(store)) => format!("{directory}, and old files in {store}"),
        },
        if site.advertise.is_some() {
            format!("a share of {}", counted(shards as u64, "shard"))
        } else {
            counted(shards as u64, "shard")
        },
        cpus.join(","),
        site.config.io.name(),
    )
}
