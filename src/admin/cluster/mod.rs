//! A cluster's routes, and the answers to other brokers' requests.

mod brokers;
pub mod peers;
mod recovery;
pub mod status;

use super::http::routes::Need::SuperUser;
use super::http::routes::Routes;

pub(super) fn routes(routes: &mut Routes) {
    routes.at("/cluster").get(SuperUser, status::get);
    routes.at("/cluster/recovery").post(SuperUser, recovery::recover);
    routes.at("/cluster/shards").put(SuperUser, brokers::grow);
    routes.at("/cluster/brokers/{number}").delete(SuperUser, brokers::remove);
    routes
        .at("/cluster/brokers/{number}/drain")
        .post(SuperUser, brokers::drain)
        .delete(SuperUser, brokers::end_drain);
}
