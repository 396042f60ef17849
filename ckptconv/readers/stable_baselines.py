from ckptconv.storage.tree import File, Folder
def find(place: File | Folder) -> None:
    return None
