//! `geminga serve`: starts the broker's parts in order, and stops them on a signal.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use sd_notify::NotifyState;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::config::{self, Flags, Machine, Settings, mistakes};
use super::join::{Joined, Membership};
use super::output::{counted, print};
use super::{Failure, block_on, initial_admin, join, stop_signal, stored_policies};
use crate::admin::{self, BrokerSettings, Loaded, Ports, Worker};
use crate::auth::Authenticator;
use crate::catalog::{Catalog, Snapshot};
use crate::cluster::replicated;
use crate::protocol;
use crate::protocol::session::Protocol;
use crate::quota;
use crate::remote::Tier;
use crate::runtime::{Audit, host};
use crate::server::data_dir::replay_journal::JournalFiles;
use crate::server::{Gatekeeper, Running, Storage, data_dir, worker_queues};
use crate::types::identity::BrokerIdentity;
use crate::types::units::{MIB, format_size};

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let machine = Machine::find().map_err(Failure::failed)?;
    let settings = config::load(flags, &machine).map_err(Failure::usage)?;
    start_logging(&settings);
    // Abort on any panic. If one core died alone, the others would keep acknowledging messages
    // while part of the broker was dead.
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

fn start_logging(settings: &Settings) {
    // openraft logs every failed request as an error. The broker says itself what matters.
    let of_raft =
        if settings.log_level == Level::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(settings.log_level).with_target("openraft", of_raft);
    let logs = tracing_subscriber::fmt()
        .with_max_level(settings.log_level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false);
    if settings.logs_json {
        logs.json().flatten_event(true).finish().with(filter).init()
    } else {
        logs.finish().with(filter).init()
    }
}

async fn serve(mut settings: Settings, machine: &Machine) -> Result<(), Failure> {
    let mut stop = stop_signal()?;
    // Ignore SIGHUP. Key files are reloaded automatically, and a user who sends the signal anyway
    // must not kill the broker.
    let _hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())
        .map_err(Failure::failed)?;
    settings.overrides.iter().for_each(|text| tracing::warn!("{text}"));
    for mistake in
        mistakes::unknown_variables().into_iter().chain(mistakes::changed_name(&settings))
    {
        tracing::warn!("{mistake}");
    }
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
    let first_user = security.load_initial_admin().map_err(Failure::usage)?;
    let _lock = data_dir::take(&settings.site.config.data_dir).map_err(Failure::failed)?;
    let root = &settings.site.config.data_dir;
    if root.join(data_dir::BACKUP_MARK).exists() {
        data_dir::check_catalog_exists(root)
            .and_then(|()| data_dir::end_life_as_backup(root))
            .map_err(Failure::failed)?;
    }
    if let Some(acceptor) = authenticator.as_ref().and_then(|own| own.kerberos.as_ref()) {
        let (files, earlier) =
            JournalFiles::open(&settings.site.config.data_dir).map_err(|error| {
                Failure::failed(format!("cannot read the Kerberos replay cache: {error}"))
            })?;
        acceptor.set_journal(Box::new(files), earlier);
    }
    let cores = settings.site.config.cores.len();
    quota::set_core_count(cores);
    let listeners = listen_on_all(&mut settings.site, cores)?;

    if let Some(why) = settings.choose_io().map_err(Failure::failed)? {
        tracing::warn!(
            "using the portable runtime, which is as durable and takes more CPU, since {why}"
        );
    }
    let opening = async {
        let opened = open(&mut settings).await?;
        if let Some((name, user)) = first_user {
            initial_admin::create(&opened.catalog, name, user).await?;
        }
        Ok::<_, Failure>(opened)
    };
    let Opened { catalog, joined, tier, _pool_locks } = tokio::select! {
        opened = opening => opened?,
        never = admin::answer_while_starting(listeners.http[0].as_ref()) => match never {},
        () = &mut stop => return Ok(()),
    };
    let gatekeeper = start_gatekeeper(authenticator, settings.audit_log.take())?;
    let site = settings.site;
    data_dir::note_cluster_name(&site.config.data_dir, &site.config.cluster_name);
    warn_of_risks(&site, machine, &catalog.snapshot());
    warn_of_flags_left_out(&site, &catalog.snapshot());
    let (senders, receivers): (_, Vec<_>) = (0..cores).map(|_| worker_queues()).unzip();
    let workers = receivers.into_iter().zip(listeners.secure);
    let workers = workers.map(|(queues, listeners)| Worker { queues, listeners }).collect();
    let running = Running::start(
        site.config.clone(),
        identity(site.ports, &catalog.snapshot()),
        catalog.clone(),
        Arc::new(gatekeeper),
        listeners.plain,
        senders,
        Storage { tier, replication: joined.as_ref().and_then(Joined::replication) },
    )
    .map_err(Failure::failed)?;
    let (membership, cluster) =
        joined.map(|joined| joined.start(catalog.clone(), running.cores())).unzip();
    let banner =
        banner(&site, &catalog.snapshot(), settings.store.as_ref().map(|store| &*store.url));
    let cores = running.cores();
    let mut serving =
        Box::pin(admin::serve(listeners.http, workers, catalog, cores, site, loaded, cluster));
    // The first poll starts the workers, which must come before the broker says that it is ready.
    _ = futures_util::FutureExt::now_or_never(&mut serving);
    // Admin calls are answered during a handover too.
    let life = async {
        let announce = async {
            if let Some(membership) = &membership {
                membership.settled().await;
            }
            print(banner)?;
            tell_systemd(NotifyState::Ready);
            std::future::pending::<Result<(), Failure>>().await
        };
        tokio::select! {
            biased;
            failed = announce => failed?,
            () = stop => {}
            Some(()) = OptionFuture::from(membership.as_ref().map(Membership::removed)) => {}
        }
        tell_systemd(NotifyState::Stopping);
        if let Some(membership) = membership {
            membership.stop().await;
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        biased;
        outcome = life => outcome?,
        never = serving => match never {},
    }
    running.stop().map_err(Failure::failed)?;
    tracing::info!("stopped cleanly");
    Ok(())
}

struct Opened {
    catalog: Catalog,
    joined: Option<Joined>,
    tier: Option<Arc<Tier>>,
    _pool_locks: Vec<File>,
}

/// Opens all that the cores need in order to start. In a cluster, this can wait for other machines.
async fn open(settings: &mut Settings) -> Result<Opened, Failure> {
    let root = &settings.site.config.data_dir.clone();
    let Some(cluster) = &settings.cluster else {
        if replicated::is_member_directory(root) {
            return Err(Failure::usage(format!(
                "{} belongs to a replicated cluster; give --peers, or restore a backup of the cluster to run a single broker",
                root.display()
            )));
        }
        let catalog = join::open_own_catalog(settings)?;
        let _pool_locks =
            take_pools(settings, catalog.snapshot().pools().filter_map(|(name, _)| name))?;
        stored_policies::check(settings, &catalog, None).await?;
        data_dir::mark_format(root).map_err(Failure::failed)?;
        stored_policies::store(settings, &catalog).await?;
        fit_segments(settings, catalog.snapshot().broker.shards);
        return Ok(Opened { catalog, joined: None, tier: join::open_tier(settings)?, _pool_locks });
    };
    let (mut sockets, address) = listen(
        SocketAddr::new(settings.site.bind, cluster.peer_port),
        "--peer-port",
        1,
        host::MOMENT,
    )?;
    // A replicated cluster's broker may hold any of the shards, and makes the pools that it lacks.
    let usual_shards = replicated::DEFAULT_REPLICAS * settings.site.config.cores.len() as u32;
    fit_segments(settings, cluster.shards.unwrap_or(usual_shards));
    let on_disk =
        data_dir::pools_in(root).filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let pools =
        BTreeSet::from_iter(on_disk.chain(settings.pool_dirs.iter().map(|(name, _)| name.clone())));
    let (_pool_locks, tier) =
        (take_pools(settings, pools.iter().map(String::as_str))?, join::open_tier(settings)?);
    let cluster = settings.cluster.as_ref().expect("it was just found");
    let (joined, catalog) =
        join::join(settings, cluster, (sockets.remove(0), address.port()), tier.clone()).await?;
    stored_policies::check(settings, &catalog, joined.location()).await?;
    stored_policies::store(settings, &catalog).await?;
    fit_segments(settings, catalog.snapshot().shards().count() as u32);
    Ok(Opened { catalog, joined: Some(joined), tier, _pool_locks })
}

fn identity(ports: Ports, catalog: &Snapshot) -> BrokerIdentity {
    // A cluster's first partition id was chosen at random when it was founded.
    let number =
        if catalog.is_clustered() { catalog.broker.first_partition } else { fastrand::u64(..) };
    BrokerIdentity {
        id: format!("{number:016x}"),
        port: ports.native,
        tls_port: ports.native_tls,
        http_port: ports.http,
        https_port: ports.https,
    }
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

fn warn_of_risks(
    BrokerSettings { config, security, bind, ports, .. }: &BrokerSettings,
    machine: &Machine,
    catalog: &Snapshot,
) {
    for warning in machine.warnings(config) {
        tracing::warn!("{warning}");
    }
    if !bind.is_loopback() && !security.authenticates() {
        tracing::warn!(
            "there is no authentication: whoever can reach {bind} can read, write and delete every topic"
        );
    } else if !bind.is_loopback()
        && ports.native.or(ports.pulsar).or(ports.kafka).or(ports.amqp).or(ports.http).is_some()
    {
        tracing::warn!(
            "tokens and passwords cross the network in the clear on the ports without TLS; set those to off"
        );
    }
    if security.authenticates() && security.super_users.is_empty() {
        tracing::warn!("there are no --super-users, so nobody can create a tenant");
    }
    if !catalog.is_stateless() && host::is_in_memory(&config.data_dir).unwrap_or(false) {
        tracing::warn!(
            "{} is on tmpfs, so nothing in it outlasts a reboot",
            config.data_dir.display()
        );
    }
}

/// Warns about flags that the catalog suggests were given at an earlier start and are now missing.
fn warn_of_flags_left_out(site: &BrokerSettings, catalog: &Snapshot) {
    if let Some((name, found)) =
        catalog.all_namespaces().find(|(name, _)| catalog.is_misnamed_for(name))
    {
        tracing::warn!(
            "{name} is served by {}, and this cluster is now called {}, so its clients are refused; give --cluster-name",
            found.clusters.join(", "),
            site.config.cluster_name
        );
    }
    if !site.security.authenticates() && !catalog.users.by_name.is_empty() {
        tracing::warn!("there are users, whose passwords nobody is asked for; give --auth-users");
    }
    if !site.security.authenticates()
        && let Some((name, _)) =
            catalog.all_namespaces().find(|(_, found)| !found.grants.is_empty())
    {
        tracing::warn!(
            "{name} has grants, which keep nobody out, since there is no authentication"
        );
    }
}

/// Notifies systemd. Does nothing unless systemd has asked for notifications.
fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd: {error}");
    }
}

fn take_pools<'a>(
    settings: &Settings,
    names: impl Iterator<Item = &'a str>,
) -> Result<Vec<File>, Failure> {
    let root = &settings.site.config.data_dir;
    let linked = settings
        .pool_dirs
        .iter()
        .try_for_each(|(name, directory)| data_dir::link_pool(root, name, directory));
    linked
        .and_then(|()| names.map(|name| data_dir::take_pool(root, name)).collect())
        .map_err(Failure::failed)
}

struct Listeners {
    /// For each protocol, a socket for each core.
    plain: Vec<(Protocol, Vec<TcpListener>)>,
    /// For each core's worker, a socket for each protocol with TLS.
    secure: Vec<Vec<(Protocol, TcpListener)>>,
    http: [Option<tokio::net::TcpListener>; 2],
}

/// Binds every enabled port. Each port of 0 in `ports` is replaced by the port that was assigned.
fn listen_on_all(site: &mut BrokerSettings, cores: usize) -> Result<Listeners, Failure> {
    let (bind, ports) = (site.bind, &mut site.ports);
    let on_within = |port: &mut Option<u16>, flag, count, patience| {
        let Some(port) = port else { return Ok(Vec::new()) };
        let (sockets, address) = listen(SocketAddr::new(bind, *port), flag, count, patience)?;
        *port = address.port();
        Ok::<_, Failure>(sockets)
    };
    let on = |port: &mut Option<u16>, flag, count| on_within(port, flag, count, host::MOMENT);
    let mut plain = vec![
        (protocol::native::PROTOCOL, on(&mut ports.native, "--port", cores)?),
        (protocol::pulsar::PROTOCOL, on(&mut ports.pulsar, "--pulsar-port", cores)?),
        (protocol::kafka::PROTOCOL, on(&mut ports.kafka, "--kafka-port", cores)?),
    ];
    let on_control = |port: &mut Option<u16>, flag| {
        on(port, flag, 1)?.pop().map(adopt).transpose().map_err(Failure::failed)
    };
    let http = on_control(&mut ports.http, "--http-port")?;
    let mut secure = Vec::from_iter((0..cores).map(|_| Vec::new()));
    let mut with_tls = vec![
        (protocol::native::PROTOCOL, on(&mut ports.native_tls, "--tls-port", cores)?),
        (protocol::pulsar::PROTOCOL, on(&mut ports.pulsar_tls, "--pulsar-tls-port", cores)?),
        (protocol::kafka::PROTOCOL, on(&mut ports.kafka_tls, "--kafka-tls-port", cores)?),
    ];
    let https = on_control(&mut ports.https, "--https-port")?;
    for named in &site.config.listeners {
        let protocol = if named.is_for_kafka() {
            protocol::kafka::PROTOCOL
        } else {
            protocol::pulsar::PROTOCOL
        };
        let list = if named.is_secure() { &mut with_tls } else { &mut plain };
        list.push((protocol, on(&mut Some(named.port), "--listeners", cores)?));
    }
    // These come last, so that a port which the user has chosen for another listener wins over their defaults.
    let amqp = [
        (&mut plain, &mut ports.amqp, "--amqp-port"),
        (&mut with_tls, &mut ports.amqp_tls, "--amqp-tls-port"),
    ];
    for ((list, port, flag), is_default) in amqp.into_iter().zip(site.has_default_amqp_ports) {
        // A broker that was just killed has let go of the other ports by now, and RabbitMQ may never let go of this one.
        match on_within(
            port,
            flag,
            cores,
            if is_default { host::MOMENT / 10 } else { host::MOMENT },
        ) {
            Err(failure) if is_default => {
                tracing::warn!("going on without this listener for AMQP: {}", failure.message);
                *port = None;
            }
            sockets => list.push((protocol::amqp::PROTOCOL, sockets?)),
        }
    }
    for (protocol, sockets) in with_tls {
        for (own, socket) in secure.iter_mut().zip(sockets) {
            socket.set_nonblocking(true).map_err(Failure::failed)?;
            own.push((protocol, socket));
        }
    }
    Ok(Listeners { plain, secure, http: [http, https] })
}

/// Limits the segment size to a sixteenth of a shard's share of the disk, since a shard needs a few
/// segments beyond its data.
fn fit_segments(settings: &mut Settings, shards: u32) {
    let config = &mut settings.site.config;
    if settings.may_shrink_segments
        && let Ok(space) =
            File::open(&config.data_dir).and_then(|directory| host::space_of(&directory))
    {
        let most_bytes = space.total_bytes / 16 / u64::from(shards).max(config.cores.len() as u64);
        config.segment_bytes =
            config.segment_bytes.min((most_bytes / MIB as u64).max(1) * MIB as u64);
    }
}

fn listen(
    address: SocketAddr,
    flag: &str,
    count: usize,
    patience: Duration,
) -> Result<(Vec<TcpListener>, SocketAddr), Failure> {
    let bound =
        host::listen(address, count, patience).and_then(|all| Ok((all[0].local_addr()?, all)));
    bound.map(|(address, sockets)| (sockets, address)).map_err(|error| {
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

fn banner(site: &BrokerSettings, catalog: &Snapshot, store: Option<&str>) -> String {
    let shards = catalog.shards().count();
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
    let amqp = urls([("amqp", ports.amqp), ("amqps", ports.amqp_tls)]);
    let admin = urls([("http", ports.http), ("https", ports.https)]);
    let console = admin
        .split(' ')
        .next()
        .unwrap_or_default()
        .replace("0.0.0.0", "127.0.0.1")
        .replace("[::]", "[::1]");
    let first = native.split(' ').next().filter(|url| *url != super::endpoints::DEFAULT_URL);
    let url = first.map(|url| format!(" --url {url}")).unwrap_or_default()
        + match &site.security {
            security if security.requires_users => " --user USER --password PASSWORD",
            security if security.authenticates() => " --token TOKEN",
            _ => "",
        };
    format!(
        "Geminga {} is serving\n  \
           native  {native}\n  \
           pulsar  {pulsar}\n  \
         kafka   {kafka}\n  \
         amqp    {amqp}\n  \
           admin   {admin}\n  \
         console {console}/console/\n  \
           data    {}\n  \
           cores   {} on CPUs {} with {} I/O, within {memory}\n\
         Try: echo hello | geminga produce demo{url} && geminga consume demo --from earliest --count 1{url}",
        env!("CARGO_PKG_VERSION"),
        match (site.config.data_dir.display(), store) {
            (directory, None) => directory.to_string(),
            (directory, Some(store)) if catalog.is_stateless() => format!(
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
