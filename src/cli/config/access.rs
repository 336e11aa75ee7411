//! The settings for listeners and authentication. A setting that would have no effect is refused.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use super::{Sources, cluster, values};
use crate::admin::{BrokerSettings, OidcSettings, Ports, Security};
use crate::types::listener::NamedListener;
use crate::types::native_url::{DEFAULT_PORT, DEFAULT_TLS_PORT};

pub fn load_security(sources: &Sources<'_>) -> Result<Security, String> {
    let (auth_users, rules) =
        (setting!(sources, auth_users, None), setting!(sources, kerberos_rules, None));
    let security = Security {
        requires_users: auth_users == Some(true),
        initial_admin_password_file: setting!(sources, initial_admin_password_file, None),
        oidc: load_oidc(sources)?,
        kerberos: setting!(sources, kerberos_keytab, None)
            .map(|path| (path, rules.unwrap_or_default())),
        secret_keys: setting!(sources, auth_secret_key, None).unwrap_or_default(),
        public_keys: setting!(sources, auth_public_key, None).unwrap_or_default(),
        audience: setting!(sources, auth_audience, None),
        password_file: setting!(sources, auth_password_file, None),
        anonymous_role: setting!(sources, anonymous_role, None),
        super_users: setting!(sources, super_users, None).unwrap_or_default(),
        tls: setting!(sources, tls_cert, None).zip(setting!(sources, tls_key, None)),
        client_ca: setting!(sources, tls_client_ca, None),
    };
    let tls_keys = [
        "tls_cert",
        "tls_key",
        "tls_client_ca",
        "tls_port",
        "pulsar_tls_port",
        "https_port",
        "pulsar_tls_advertise",
        "kafka_tls_port",
        "kafka_tls_advertise",
        "amqp_tls_port",
    ];
    sources.require(&tls_keys, security.tls.is_some(), "this needs both tls_cert and tls_key")?;
    sources.require(
        &["auth_audience"],
        security.takes_tokens(),
        "this needs auth_secret_key or auth_public_key",
    )?;
    sources.require(
        &["super_users", "anonymous_role"],
        security.authenticates(),
        "this needs authentication, by auth_users, auth_secret_key, auth_public_key, auth_password_file, oidc_issuer, kerberos_keytab or tls_client_ca",
    )?;
    sources.require(
        &["initial_admin_password_file"],
        !security.super_users.is_empty(),
        "this needs super_users, of which the first gets the password",
    )?;
    sources.require(
        &["auth_users"],
        security.requires_users || !security.authenticates(),
        "this cannot be false, since users can log in whenever authentication is on",
    )?;
    sources.require(
        &["kerberos_rules"],
        security.kerberos.is_some(),
        "this needs kerberos_keytab",
    )?;
    Ok(security)
}

fn load_oidc(sources: &Sources<'_>) -> Result<Option<OidcSettings>, String> {
    let given = setting!(sources, oidc_issuer, None).zip(setting!(sources, oidc_audience, None));
    let keys = ["oidc_issuer", "oidc_audience", "oidc_role_claim", "oidc_ca", "oidc_refresh"];
    sources.require(&keys, given.is_some(), "this needs both oidc_issuer and oidc_audience")?;
    let Some((issuers, audiences)) = given else { return Ok(None) };
    Ok(Some(OidcSettings {
        issuers,
        audiences,
        role_claim: setting!(sources, oidc_role_claim, None).unwrap_or_else(|| "sub".into()),
        ca: setting!(sources, oidc_ca, None),
        refresh: setting!(sources, oidc_refresh, None).unwrap_or(Duration::from_secs(300)),
    }))
}

pub fn load_bind(sources: &Sources<'_>, security: &Security) -> Result<IpAddr, String> {
    let advertised = setting!(sources, advertise, None).map(|host| cluster::bind_for(&host));
    let bind = setting!(sources, bind, None).or(advertised).unwrap_or([127, 0, 0, 1].into());
    let is_open_to_all = !security.authenticates()
        || security.anonymous_role.as_ref().is_some_and(|role| security.super_users.contains(role));
    if is_open_to_all
        && !bind.to_canonical().is_loopback()
        && setting!(sources, allow_unauthenticated, None) != Some(true)
    {
        let problem = format!(
            "whoever can reach {bind} could read, write and delete every topic; turn authentication on with --auth-secret-key, or say --allow-unauthenticated"
        );
        return Err(sources.blame(&["bind", "advertise"], None, problem));
    }
    Ok(bind.to_canonical())
}

pub fn load_ports(sources: &Sources<'_>, security: &Security) -> Result<Ports, String> {
    let with_tls = |port| security.tls.as_ref().map(|_| port);
    let mut ports = Ports {
        native: setting!(sources, port, None).unwrap_or(Some(DEFAULT_PORT)),
        native_tls: setting!(sources, tls_port, None).unwrap_or(with_tls(DEFAULT_TLS_PORT)),
        pulsar: setting!(sources, pulsar_port, None).unwrap_or(Some(6650)),
        pulsar_tls: setting!(sources, pulsar_tls_port, None).unwrap_or(with_tls(6651)),
        kafka: setting!(sources, kafka_port, None).unwrap_or(Some(9092)),
        kafka_tls: setting!(sources, kafka_tls_port, None).unwrap_or(with_tls(9093)),
        http: setting!(sources, http_port, None).unwrap_or(Some(8080)),
        https: setting!(sources, https_port, None).unwrap_or(with_tls(8443)),
        amqp: None,
        amqp_tls: setting!(sources, amqp_tls_port, None).unwrap_or(with_tls(5671)),
    };
    // An upgrade must open no way round TLS, or round a port that has been turned off.
    let is_open = security.tls.is_none()
        && [ports.native, ports.pulsar, ports.kafka, ports.http].iter().all(Option::is_some);
    ports.amqp = setting!(sources, amqp_port, None).unwrap_or(is_open.then_some(5672));
    if ports.http.or(ports.https).is_none() {
        return Err(sources.blame(
            &["http_port"],
            None,
            "the admin API needs http_port or https_port".into(),
        ));
    }
    Ok(ports)
}

pub fn load_listeners(
    sources: &Sources<'_>,
    security: &Security,
) -> Result<Vec<NamedListener>, String> {
    let listeners = setting!(sources, listeners, None).unwrap_or_default();
    let is_met = security.tls.is_some() || !listeners.iter().any(NamedListener::is_secure);
    sources.require(
        &["listeners"],
        is_met,
        "a listener with +ssl needs both tls_cert and tls_key",
    )?;
    Ok(listeners)
}

/// Refuses two listeners on one port. AMQP's default ports give way by themselves.
pub fn check_ports_differ(
    sources: &Sources<'_>,
    site: &BrokerSettings,
    peer_port: Option<u16>,
) -> Result<(), String> {
    let (ports, [is_default, is_default_tls]) = (site.ports, site.has_default_amqp_ports);
    let fixed = [
        ("port", ports.native),
        ("tls_port", ports.native_tls),
        ("pulsar_port", ports.pulsar),
        ("pulsar_tls_port", ports.pulsar_tls),
        ("kafka_port", ports.kafka),
        ("kafka_tls_port", ports.kafka_tls),
        ("http_port", ports.http),
        ("https_port", ports.https),
        ("amqp_port", ports.amqp.filter(|_| !is_default)),
        ("amqp_tls_port", ports.amqp_tls.filter(|_| !is_default_tls)),
        ("peer_port", peer_port),
    ];
    let named = site.config.listeners.iter().map(|one| ("listeners", Some(one.port)));
    let mut owners = HashMap::new();
    for (key, port) in fixed.into_iter().chain(named) {
        if let Some(port) = port.filter(|port| *port != 0)
            && let Some(other) = owners.insert(port, key)
        {
            let problem = format!(
                "{other} and {key} both have port {port}; give each listener a port of its own"
            );
            return Err(sources.blame(&[key, other], None, problem));
        }
    }
    Ok(())
}
