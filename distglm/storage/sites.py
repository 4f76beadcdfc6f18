"""From an address to the way that stores are published there."""

from distglm.storage.addresses import Address, Options
from distglm.storage.files import folder_at
from distglm.storage.folders import LocalFolder
from distglm.storage.publication import Site
from distglm.storage.publication_local import LocalSite
from distglm.storage.publication_remote import RemoteSite


def site_at(location: Address, storage_options: Options = None) -> Site:
    folder = folder_at(location, storage_options)
    return LocalSite(folder.path) if isinstance(folder, LocalFolder) else RemoteSite(folder)
