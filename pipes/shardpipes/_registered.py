"""Importing these modules adds their methods to `Pipe`. A new built-in stage gets a line here."""

import shardpipes._compat.torchdata.adapter
import shardpipes._compat.torchdata.exports
import shardpipes._inspect.dry_run
import shardpipes._inspect.gallery
import shardpipes._inspect.graph_view
import shardpipes._stages.batch.batch
import shardpipes._stages.batch.bucket
import shardpipes._stages.batch.collate
import shardpipes._stages.batch.pack
import shardpipes._stages.order.cache
import shardpipes._stages.order.combine
import shardpipes._stages.order.limit
import shardpipes._stages.order.repeat
import shardpipes._stages.order.shuffle
import shardpipes._stages.order.split
import shardpipes._stages.read.group_by_key
import shardpipes._stages.read.join
import shardpipes._stages.read.load_tar
import shardpipes._stages.transform.compose
import shardpipes._stages.transform.crop
import shardpipes._stages.transform.decode
import shardpipes._stages.transform.fields
import shardpipes._stages.transform.functions
import shardpipes._stages.transform.media
import shardpipes._writing.save
