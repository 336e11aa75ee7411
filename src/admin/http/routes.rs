//! The table of routes. Every route must declare the permission that its caller needs.

use std::collections::HashMap;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, on};

use crate::admin::Admin;

const MAX_BODY_BYTES: usize = 64 << 10;

/// What a caller must have, on the tenant, the namespace or the topic that the path names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// Any logged-in role. The response has only the caller's own data, or data of no tenant.
    Login,
    /// A produce or consume grant on the namespace itself.
    List,
    See,
    Produce,
    Consume,
    TenantAdmin,
    SuperUser,
}

pub type Rules = HashMap<String, Vec<(Method, Need)>>;

pub struct Routes {
    pub router: Router<Admin>,
    pub rules: Rules,
    /// `prefix` and `max_body_bytes` apply to the routes that are added next.
    pub prefix: &'static str,
    pub max_body_bytes: usize,
}

macro_rules! methods {
    ($($name:ident $method:ident)*) => {$(
        pub fn $name<T: 'static>(self, need: Need, handler: impl Handler<T, Admin>) -> Self {
            let Self { routes, path } = self;
            routes.rules.entry(path.clone()).or_default().push((Method::$method, need));
            let route = on(MethodFilter::$method, handler).layer(DefaultBodyLimit::max(routes.max_body_bytes));
            routes.router = std::mem::take(&mut routes.router).route(&path, route);
            Self { routes, path }
        }
    )*};
}

pub struct Path<'a> {
    routes: &'a mut Routes,
    path: String,
}

impl Path<'_> {
    methods! { get GET put PUT post POST delete DELETE }
}

impl Routes {
    pub fn all() -> Self {
        let mut routes =
            Self { router: Router::new(), rules: Rules::new(), prefix: "", max_body_bytes: 0 };
        for add in [
            crate::admin::api::brokers::routes,
            crate::admin::amqp::management::routes,
            crate::admin::api::identity::routes,
            crate::admin::api::apply::routes,
            crate::admin::console::routes,
            crate::admin::monitoring::metrics::routes,
            crate::admin::monitoring::overview::routes,
            crate::admin::api::why::routes,
            crate::admin::storage::backups::routes,
            crate::admin::storage::disk::routes,
            crate::admin::storage::rebalance::routes,
            crate::admin::cluster::routes,
            crate::admin::api::clusters::routes,
            crate::admin::api::grants::routes,
            crate::admin::api::users::routes,
            crate::admin::api::limits::routes,
            crate::admin::api::pulsar_limits::routes,
            crate::admin::api::policies::routes,
            crate::admin::api::hints::routes,
            crate::admin::api::properties::routes,
            crate::admin::api::broker_stats::routes,
            crate::admin::api::preview::routes,
            crate::admin::api::seeks::routes,
            crate::admin::api::schemas::routes,
            crate::admin::api::messages::routes,
            crate::admin::api::queues::routes,
            crate::admin::api::routers::routes,
            crate::admin::api::scan::routes,
            crate::admin::api::tenants::routes,
            crate::admin::api::topics::routes,
            crate::admin::api::transactions::routes,
            crate::admin::api::pulsar_transactions::routes,
            crate::admin::api::subscriptions::routes,
        ] {
            routes.prefix = "/admin/v2";
            routes.max_body_bytes = MAX_BODY_BYTES;
            add(&mut routes);
        }
        routes
    }

    pub fn at(&mut self, path: impl std::fmt::Display) -> Path<'_> {
        Path { path: format!("{}{path}", self.prefix), routes: self }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The role matrix in `tests/it/tenancy` checks each line of `routes.txt` against a running
    /// broker.
    #[test]
    fn every_route_is_in_the_matrix_with_its_rule() {
        let line = |(path, rules): (String, Vec<(Method, Need)>)| {
            rules.iter().fold(path, |line, (method, need)| format!("{line} {method}={need:?}"))
        };
        let served: BTreeSet<_> = Routes::all().rules.into_iter().map(line).collect();
        let walked = include_str!("../../../tests/it/tenancy/routes.txt")
            .lines()
            .map(str::to_owned)
            .collect();
        let differing: Vec<_> = served.symmetric_difference(&walked).cloned().collect();
        assert!(
            differing.is_empty(),
            "these are served or in routes.txt, and not both:\n{}",
            differing.join("\n")
        );
    }
}
